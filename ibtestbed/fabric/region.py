"""The part of a fabric that a lab's own hosts use. A shared fabric may be a hundred times larger."""

from collections.abc import Collection
from dataclasses import replace

from ibtestbed.fabric.topology import Cable, Topology


def switches_between(topology: Topology, nodes: Collection[str]) -> set[str]:
    """The switches among the nodes, and those on any shortest path from one of them to another."""
    ends = {name for name in nodes if topology.is_switch(name)}
    neighbours: dict[str, set[str]] = {switch.name: set() for switch in topology.switches}
    for a, b in filter(topology.is_trunk, topology.cables):
        neighbours[a.node].add(b.node)
        neighbours[b.node].add(a.node)
    found = set()
    for start in ends:
        rings, seen = [{start}], {start}
        while onward := set().union(*(neighbours[name] for name in rings[-1])) - seen:
            rings.append(onward)
            seen |= onward
        wanted: set[str] = set()
        for ring in reversed(rings):
            wanted = {name for name in ring if name in ends or neighbours[name] & wanted}
            found |= wanted
    return found


def hops_from(topology: Topology, start: str, cut: Collection[Cable]) -> dict[str, int]:
    """The fewest cables between a switch and each that it reaches."""
    hops, queue = {start: 0}, [start]
    for name in queue:
        for port in topology.ports_of(name):
            far = topology.peer(port).node
            if far not in hops and topology.is_switch(far) and topology.cable_at[port] not in cut:
                hops[far] = hops[name] + 1
                queue.append(far)
    return hops


def region(topology: Topology, also: Collection[Cable]) -> Topology:
    """The hosts' own cables and those given, with the switches between them."""
    rails = {host: topology.rails(host) for host in topology.operators}
    own = [port for ports in rails.values() for port in ports if topology.by_name[port.node].device]
    cables = [*also, *(topology.cable_at[port] for port in own if port in topology.cable_at)]
    kept = {port.node for port in own} | {end.node for cable in cables for end in cable}
    kept |= switches_between(topology, kept)
    inside = tuple(cable for cable in topology.cables if cable.a.node in kept and cable.b.node in kept)
    return replace(
        topology,
        nodes=tuple(node for node in topology.nodes if node.name in kept),
        cables=inside,
        host_ports={
            h: tuple(p for p in ports if p.node in kept) for h, ports in topology.host_ports.items() if h in rails
        },
        job_ports={host: port for host, port in topology.job_ports.items() if host in rails},
        rates={str(cable.a): topology.rate(cable) for cable in inside},
        is_partial=any(switch.name not in kept for switch in topology.switches),
    )
