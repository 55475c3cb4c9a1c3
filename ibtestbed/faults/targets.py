"""Turns a fault's target into cables."""

import re

from ibtestbed.errors import unknown
from ibtestbed.fabric.topology import Cable, Port, Topology

BUSIEST = "busiest"


def candidates(topology: Topology, target: str) -> list[tuple[Cable, ...]]:
    """The sets of cables that a target may turn out to be. Only ``busiest`` has more than one."""
    if target == BUSIEST:
        trunks = [cable for cable in topology.cables if topology.is_trunk(cable)]
        return [(cable,) for cable in trunks or topology.cables]
    named = _named_targets(topology)
    if re.fullmatch(r"0x[0-9a-f]{1,16}", target, re.IGNORECASE):
        guids = _guids(topology)
        if int(target, 16) not in guids:
            raise ValueError(unknown("target", target, [f"{guid:#018x}" for guid in guids]))
        ports = guids[int(target, 16)]
    elif target in named:
        ports = named[target]
    else:
        raise ValueError(unknown("target", target, [BUSIEST, *named]))
    return [tuple(topology.cable_at[port] for port in ports)]


def _named_targets(topology: Topology) -> dict[str, list[Port]]:
    named: dict[str, list[Port]] = {}
    for node in topology.nodes:
        named[node.name] = topology.ports_of(node.name)
        for port in named[node.name]:
            named[str(port)] = [port]
            if node.device:
                named[f"{node.name}/{node.device}:{port.number}"] = [port]
            if node.name in topology.compute:
                named.setdefault(f"rail:{port.number}", []).append(port)
    return named


def _guids(topology: Topology) -> dict[int, list[Port]]:
    guids = {node.guid: topology.ports_of(node.name) for node in topology.nodes}
    for node in topology.adapters:
        guids |= {node.port_guid(port.number): [port] for port in topology.ports_of(node.name)}
    return guids
