"""Works out what faults may touch on a fabric that others may share."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from ibtestbed.errors import InputError
from ibtestbed.fabric import hosts, targets
from ibtestbed.fabric.scope import SPEEDS, Scope
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.labs.cluster import equipment
from ibtestbed.labs.cluster.survey import Survey, side_by_side

# These releases of rdma-core refuse to open a local port that is Down, and so cannot enable it again.
_ONE_WAY = re.compile(r"56\.[012]|57\.[01]|(58|59|60)\.0|.*mlnx(5[6-9]|60)\b.*")
_MANAGERS = "subnet_managers"


def find_scope(topology: Topology, surveys: Sequence[Survey], masters: Collection[Port]) -> Scope:
    able = [survey for survey in surveys if not survey.powerless]
    one_way = dict(zip((survey.name for survey in able), side_by_side(_why_one_way, able), strict=True))
    is_vm = surveys[0].member.settings.lab == "vm"
    scope = Scope(equipment.capabilities(is_vm), topology, aliases=hosts.aliases(topology))
    return replace(
        scope,
        ports=_allowed(topology, surveys, scope),
        outlets={port: each for survey in surveys for port, each in equipment.outlets(topology, survey).items()},
        equipment={survey.name: equipment.equipment(topology, survey, masters) for survey in surveys},
        speeds=SPEEDS[3:6] if is_vm else SPEEDS,
        allows_managers=is_vm or any({"all", _MANAGERS} & set(survey.member.settings.allow) for survey in surveys),
        lifelines=_lifelines(topology, surveys),
        powerless={survey.name: survey.powerless for survey in surveys if survey.powerless},
        one_way={name: why for name, why in one_way.items() if why},
    )


def _allowed(topology: Topology, surveys: Sequence[Survey], scope: Scope) -> frozenset[Port]:
    def named(variable: str, entries: set[str]) -> set[Port]:
        if "all" in entries:
            return set(topology.cable_at)
        try:
            return {port for entry in entries for port in targets.ports(topology, scope.rename(entry))}
        except ValueError as error:
            raise InputError(f"In the inventory, ibtestbed_{variable} has an {error}") from None

    if not topology.cables:
        return frozenset()
    own = {port for host in topology.operators for port in topology.rails(host)}
    allowed = named("allow", {entry for survey in surveys for entry in survey.member.settings.allow} - {_MANAGERS})
    denied = named("deny", {entry for survey in surveys for entry in survey.member.settings.deny})
    return frozenset((own | allowed) - {end for port in denied for end in topology.cable_at.get(port, ())})


def _lifelines(topology: Topology, surveys: Sequence[Survey]) -> dict[Cable, str]:
    """Where SSH runs over IPoIB, its other end may be anywhere, so only the hosts' other cables are safe to cut."""
    clients = [survey.ssh_client for survey in surveys]
    carrying = {
        topology.rails(survey.name)[survey.ports.index(port)]: survey.name
        for survey in surveys
        for port in survey.ports_under([*survey.ssh_addresses, *clients])
    }
    if not carrying:
        return {}
    advice = "Reach the hosts over Ethernet, with ansible_host"
    own = {port for host in topology.operators for port in topology.rails(host)}
    elsewhere = f"the SSH path to {min(carrying.values())} runs over the fabric, and may cross it. {advice}"
    lifelines = {cable: elsewhere for cable in topology.cables if own.isdisjoint(cable)}
    for port, host in carrying.items():
        if port in topology.cable_at:
            lifelines[topology.cable_at[port]] = f"the SSH path of {host} runs over it. {advice}"
    return lifelines


def _why_one_way(survey: Survey) -> str:
    answer = survey.shell.run([*survey.sudo, "ibportstate", "-V"])
    version = re.search(r"BUILD VERSION: (\S+)", answer.errors + answer.text)
    if version is None:
        return f"ibportstate does not give its version ({answer.complaint})"
    return (
        f"rdma-core {version[1]} cannot enable a port of its own that is down" if _ONE_WAY.fullmatch(version[1]) else ""
    )
