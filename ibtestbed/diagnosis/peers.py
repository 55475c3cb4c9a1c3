"""Links that are slower than their peers in the same role. A fabric may mix generations by design."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ibtestbed.diagnosis.findings import Finding
from ibtestbed.fabric import rates
from ibtestbed.fabric.topology import Cable, Node, Port, Topology


def slow_links(topology: Topology, now: Mapping[Cable, str]) -> Iterator[Finding]:
    """A trunk's peers are the other trunks of its two switches. A host cable's lead to adapters of the same sort."""
    known = {cable: rate for cable, rate in now.items() if rates.gigabits(rate)}
    groups: defaultdict[object, Counter[str]] = defaultdict(Counter)
    for cable, rate in known.items():
        for group in (*_near(topology, cable), _anywhere(topology, cable), *{end.node for end in cable}):
            groups[group][rate] += 1
    for cable, rate in known.items():
        near = _near(topology, cable)
        peers = sum((groups[group] for group in near), Counter[str]()) - Counter({rate: len(near)})
        peers = peers or groups[_anywhere(topology, cable)] - Counter([rate])
        faster = Counter({each: count for each, count in peers.items() if rates.gigabits(each) > rates.gigabits(rate)})
        if not faster:
            continue
        usual = faster.most_common(1)[0][0]
        if is_narrow := rates.width(rate) < rates.width(usual):
            is_slow = 2 * faster.total() > peers.total() and not _is_split(topology, cable, known)
        else:
            # An older switch has shown that it can do no better.
            fastest = [max(map(rates.lane_gbps, groups[end.node])) for end in cable if topology.is_switch(end.node)]
            is_slow = 2 * faster.total() > peers.total() + 1 and min(fastest, default=0) > rates.lane_gbps(rate)
        if is_slow:
            evidence = f"it runs at {rate}, and {faster[usual]} of its {peers.total()} peers at {usual}"
            yield Finding.at("slow_link", cable, evidence + ", so it is narrow" * is_narrow)


def slow_ports(own_gbps: Mapping[Port, float]) -> Iterator[Finding]:
    """Of one host's ports. It may have a second, slower fabric, but not for one port in many."""
    counts = Counter(filter(None, own_gbps.values()))
    for port, rate in own_gbps.items():
        usual, peers = counts.most_common(1)[0] if counts else (0, 0)
        if 0 < rate < usual and counts[rate] == 1 and peers > 2:
            yield Finding.at("slow_link", (port,), f"it runs at {rate:g} Gb/s, and {peers} other ports at {usual:g}")


def _sort_of(node: Node) -> str:
    """Its model, or else its name without the numbers."""
    return node.model or re.sub(r"\d+", "", node.description or node.name)


def _near(topology: Topology, cable: Cable) -> set[object]:
    if topology.is_trunk(cable):
        return {(end.node, cable.a.node == cable.b.node) for end in cable}
    return {(cable.a.node, _sort_of(topology.by_name[cable.b.node]))}


def _anywhere(topology: Topology, cable: Cable) -> object:
    return cable.a.node == cable.b.node, *sorted(_sort_of(topology.by_name[end.node]) for end in cable)


def _is_split(topology: Topology, cable: Cable, known: Mapping[Cable, str]) -> bool:
    """A splitter cable makes two 2X links of one socket, which have neighbouring numbers."""
    for node, number in cable:
        other = topology.cable_at.get(Port(node, number + (1 if number % 2 else -1)))
        if topology.is_switch(node) and other and rates.width(known[cable]) == rates.width(known.get(other, "")) == 2:
            return True
    return False
