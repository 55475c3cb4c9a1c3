"""Finds the fabric that the hosts are on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ibtestbed.errors import InputError, LabError
from ibtestbed.fabric.listing import Listing
from ibtestbed.fabric.naming import make_topology
from ibtestbed.fabric.status import parse_sminfo
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.cluster.members import in_group
from ibtestbed.labs.cluster.survey import Survey

_SCAN_LIMIT_S = 300.0


@dataclass(frozen=True)
class Fabric:
    topology: Topology
    masters: list[Port]


def discover(surveys: Sequence[Survey]) -> Fabric:
    """Each subnet is scanned once. If no host may scan, the fabric has the hosts' adapters and no cable."""
    _refuse_twins(surveys)
    listing, seen, master_guids = Listing(), set[int](), set[int]()
    for survey in surveys:
        for port in survey.ports:
            if not survey.powerless and port.physical_state == "LinkUp" and port.guid not in seen:
                scan = survey.run_tool("ibnetdiscover", port, limit_s=_SCAN_LIMIT_S)
                listing.read(scan.text)
                seen = {guid for node in listing.nodes.values() for guid in node.port_guids.values()}
                if port.guid not in seen:
                    raise LabError(
                        f"{survey.name}: ibnetdiscover found nothing beyond {port} ({scan.complaint}). "
                        "If the fabric has an M_Key, set ibtestbed_m_key."
                    )
                if master := parse_sminfo(survey.run_tool("sminfo", port).text):
                    master_guids.add(master.guid)
    topology = make_topology(listing, {s.name: s.ports for s in surveys}, _chosen_names(surveys, listing))
    members = [survey.member for survey in surveys]
    topology = replace(
        topology,
        compute=tuple(member.name for member in in_group(members, "compute")),
        subnet_managers=tuple(member.name for member in in_group(members, "subnet_managers")),
        job_ports={s.name: topology.rails(s.name)[s.ports.index(s.job_port)] for s in surveys},
    )
    masters = [p for p in topology.adapter_ports if topology.by_name[p.node].port_guid(p.number) in master_guids]
    masters += [Port(switch.name, 0) for switch in topology.switches if switch.guid in master_guids]
    return Fabric(topology, masters)


def _refuse_twins(surveys: Sequence[Survey]) -> None:
    owners: dict[int, str] = {}
    for survey in surveys:
        for port in survey.ports:
            if (other := owners.setdefault(port.guid, survey.name)) != survey.name:
                raise InputError(f"{other} and {survey.name} are one machine: both have the port {port.guid:#018x}.")


def _chosen_names(surveys: Sequence[Survey], listing: Listing) -> dict[int, str]:
    chosen = {name: guid for survey in surveys for name, guid in survey.member.settings.names.items()}
    for name, guid in chosen.items():
        if any(name == survey.name for survey in surveys):
            raise InputError(f"ibtestbed_names: {name} is a host's name already.")
        if listing.cables and guid not in listing.nodes:
            raise InputError(f"ibtestbed_names: no node has the GUID {guid:#018x}. `ibtestbed fabric` lists them.")
    return {guid: name for name, guid in chosen.items()}
