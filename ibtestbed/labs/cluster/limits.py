"""Works out what faults may touch on a fabric that others may share."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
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


def find_scope(
    topology: Topology,
    surveys: Sequence[Survey],
    masters: Collection[Port],
    is_in_slurm_job: bool = False,
    also_denied: Collection[str] = (),
) -> Scope:
    able = [survey for survey in surveys if not survey.powerless]
    one_way = dict(zip((survey.name for survey in able), side_by_side(_why_one_way, able), strict=True))
    is_vm = surveys[0].member.settings.lab == "vm"
    scope = Scope(equipment.capabilities(is_vm), topology, aliases=hosts.aliases(topology))
    allow = {entry for survey in surveys for entry in survey.member.settings.allow}
    deny = {entry for survey in surveys for entry in survey.member.settings.deny}
    denied = _denied(scope, deny, also_denied)
    return replace(
        scope,
        ports=_allowed(scope, allow - {_MANAGERS}, denied),
        denied=denied,
        has_real_links=not any(survey.is_simulated for survey in surveys),
        outlets={port: each for survey in surveys for port, each in equipment.outlets(topology, survey).items()},
        equipment={survey.name: equipment.equipment(topology, survey, masters) for survey in surveys},
        speeds=SPEEDS[3:6] if is_vm else SPEEDS,
        allows_managers=is_vm or bool({"all", _MANAGERS} & allow),
        lifelines=_lifelines(topology, surveys),
        powerless={survey.name: survey.powerless for survey in surveys if survey.powerless},
        one_way={name: why for name, why in one_way.items() if why},
        unreliable={survey.name: why for survey in surveys if (why := _why_unreliable(survey, is_in_slurm_job))},
    )


def _named(scope: Scope, variable: str, entries: Collection[str]) -> set[Port]:
    """The ports that a list's entries name. Where no host could read the fabric, there are no names to go by."""
    ports: set[Port] = set()
    for entry in sorted(entries) if scope.topology.cables else ():
        if entry == targets.BUSIEST:
            raise InputError(f"In the inventory, ibtestbed_{variable} has {entry!r}, which is no one cable; name it.")
        try:
            ports.update(
                scope.topology.cable_at if entry == "all" else targets.ports(scope.topology, scope.rename(entry))
            )
        except ValueError as error:
            raise InputError(f"In the inventory, ibtestbed_{variable} has an {error}") from None
    return ports


def _denied(scope: Scope, entries: Collection[str], of_absent_hosts: Collection[str]) -> frozenset[Cable]:
    ports = _named(scope, "deny", entries)
    for entry in of_absent_hosts:
        with suppress(InputError):  # It may be a port of such a host, which has no name without that host.
            ports |= _named(scope, "deny", [entry])
    return frozenset(scope.topology.cable_at[port] for port in ports if port in scope.topology.cable_at)


def _allowed(scope: Scope, entries: Collection[str], denied: Collection[Cable]) -> frozenset[Port]:
    topology = scope.topology
    if not topology.cables:
        return frozenset()
    own = {port for host in topology.operators for port in topology.rails(host)}
    return frozenset((own | _named(scope, "allow", entries)) - {end for cable in denied for end in cable})


def _why_unreliable(survey: Survey, is_in_slurm_job: bool) -> str:
    """Why an undo might never run on the host, and what to do about that."""
    cut_off = "which a fault may cut off"
    if mount := survey.sections.get("python_mount"):
        return (
            f"the only Python 3.9 or later, {survey.python}, is on the network mount {mount}, {cut_off}. "
            "Install one on the node's own disk, as `ibtestbed provision` does"
        )
    if mount := survey.sections.get("folder_mount"):
        return (
            f"the undo journal, in {survey.folder}, is on the network mount {mount}, {cut_off}. "
            "Set ibtestbed_folder to a folder on the node's own disk"
        )
    # An SSH login is part of the job's extern step. Slurm kills that as soon as the node has no other step.
    if is_in_slurm_job and survey.guard == "none":
        return (
            "scancel or preemption would kill the watchdog with the Slurm job. With systemd, ansible_become or "
            "`loginctl enable-linger` on that host keeps it alive; --only runs the other scenarios"
        )
    return ""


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
