"""Turns a target's name into ports and cables."""

import re

from ibtestbed.errors import unknown
from ibtestbed.fabric.region import switches_between
from ibtestbed.fabric.topology import Port, Topology

BUSIEST = "busiest"


def candidates(topology: Topology, target: str) -> list[tuple[Port, ...]]:
    """The sets of cables that a target may turn out to be, each by its end on the target's side.

    Only ``busiest`` has more than one.
    """
    if target == BUSIEST:
        own = [
            topology.cable_at[port] for port in map(topology.job_port, topology.compute) if port in topology.cable_at
        ]
        near = switches_between(topology, {cable.a.node for cable in own})
        trunks = [cable for cable in topology.cables if cable.a.node in near and cable.b.node in near]
        found: list[tuple[Port, ...]] = [(cable.a,) for cable in trunks or dict.fromkeys(own)]
    else:
        ends = {topology.cable_at[port]: port for port in ports(topology, target) if port in topology.cable_at}
        found = [tuple(ends.values())]
    if not any(found):
        raise ValueError(f"{target!r} has no cable with a link")
    return found


def ports(topology: Topology, target: str) -> list[Port]:
    if re.fullmatch(r"0x[0-9a-f]{1,16}", target, re.IGNORECASE):
        guids = _guids(topology)
        if int(target, 16) not in guids:
            raise ValueError(unknown("target", target, [f"{guid:#018x}" for guid in guids]))
        return guids[int(target, 16)]
    named = _named(topology)
    if target not in named:
        raise ValueError(unknown("target", target, [BUSIEST, *named]))
    return named[target]


def _named(topology: Topology) -> dict[str, list[Port]]:
    named: dict[str, list[Port]] = {}
    for node in topology.nodes:
        named[node.name] = topology.ports_of(node.name)
        named |= {str(port): [port] for port in named[node.name]}
    for host in topology.operators:
        named[host] = list(topology.rails(host))
        for rail, port in enumerate(named[host], 1):
            # A host with one adapter has that adapter's name, and so its port numbers.
            named[str(port) if port.node == host else f"{host}:{rail}"] = [port]
            if device := topology.by_name[port.node].device:
                named[f"{host}/{device}:{port.number}"] = [port]
            if host in topology.compute:
                named.setdefault(f"rail:{rail}", []).append(port)
    return named


def _guids(topology: Topology) -> dict[int, list[Port]]:
    guids = {node.guid: topology.ports_of(node.name) for node in topology.nodes}
    for node in topology.adapters:
        guids |= {node.port_guid(port.number): [port] for port in topology.ports_of(node.name)}
    return guids
