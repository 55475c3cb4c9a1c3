"""Links that are slower than their peers in the same role. A fabric may mix generations by design."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from ibtestbed.diagnosis.findings import KINDS, Finding
from ibtestbed.fabric import rates
from ibtestbed.fabric.naming import FACTORY
from ibtestbed.fabric.topology import Cable, Node, Port, Topology

_BY_DESIGN = f"See whether the adapter is an older model than the others. If it is not: {KINDS['slow_link'].advice}"


def slow_links(topology: Topology, now: Mapping[Cable, str]) -> Iterator[Finding]:
    """A trunk's peers are the other trunks of its two switches. A host cable's lead to adapters of the same sort."""
    return (finding for finding, is_doubtful in _slower_links(topology, now) if not is_doubtful)


def odd_links(topology: Topology, now: Mapping[Cable, str]) -> Iterator[Finding]:
    """The slower hosts that have no peer, on a switch with hosts of several sorts. That is most often by design."""
    return (finding for finding, is_doubtful in _slower_links(topology, now) if is_doubtful)


def _slower_links(topology: Topology, now: Mapping[Cable, str]) -> Iterator[tuple[Finding, bool]]:
    known = {cable: rate for cable, rate in now.items() if rates.gigabits(rate)}
    groups: defaultdict[object, Counter[str]] = defaultdict(Counter)
    sorts: defaultdict[object, set[str]] = defaultdict(set)
    for cable, rate in known.items():
        near, beside = _near(topology, cable), _beside(topology, cable)
        for group in (*near, _anywhere(topology, cable), beside, *{end.node for end in cable}):
            groups[group][rate] += 1
        if not (adapter := topology.by_name[cable.b.node]).is_in_a_switch and FACTORY not in adapter.description:
            sorts[beside].add(_sort_of(adapter))
    for cable, rate in known.items():
        near, adapter = _near(topology, cable), topology.by_name[cable.b.node]
        peers = sum((groups[group] for group in near), Counter[str]()) - Counter({rate: len(near)})
        peers = peers or groups[_anywhere(topology, cable)] - Counter([rate])
        # A host with no peer is set beside its switch's others. A model that is known explains all but a single lane.
        is_alone = not peers and not topology.is_trunk(cable) and not adapter.is_in_a_switch
        if is_alone and (not adapter.model or rates.width(rate) == 1):
            peers = groups[_beside(topology, cable)] - Counter([rate])
        faster = Counter({each: count for each, count in peers.items() if rates.gigabits(each) > rates.gigabits(rate)})
        if not faster:
            continue
        usual = faster.most_common(1)[0][0]
        evidence = f"it runs at {rate}, and {faster[usual]} of its {peers.total()} peers at {usual}"
        if rates.width(rate) < rates.width(usual):
            if 2 * faster.total() > peers.total() and not _is_split(topology, cable, known):
                yield Finding.at("slow_link", cable, f"{evidence}, so it is narrow"), False
            continue
        # An older switch has shown that it can do no better.
        fastest = [max(map(rates.lane_gbps, groups[end.node])) for end in cable if topology.is_switch(end.node)]
        if 2 * faster.total() <= peers.total() + 1 or min(fastest, default=0) <= rates.lane_gbps(rate):
            continue
        if is_alone:
            evidence += "; their adapters have other names, so this may be an older one, and slower by design"
            is_doubtful = len(sorts[_beside(topology, cable)] - {_sort_of(adapter)}) > 1
            yield Finding.at("slow_link", cable, evidence, _BY_DESIGN), is_doubtful
        else:
            yield Finding.at("slow_link", cable, evidence), False


def below_their_best(topology: Topology, could_be: Mapping[Port, tuple[str, str]]) -> Iterator[Finding]:
    """Links of which the tools say that both ends support more. Each port has its rate, and that better one."""
    known = {cable: topology.rate(cable) for cable in topology.cables} if could_be else {}
    for port, (rate, best) in could_be.items():
        cable = topology.cable_at.get(port)
        if not (cable and rates.signal_gbps(best) == rates.signal_gbps(rate) and _is_split(topology, cable, known)):
            yield Finding.at("slow_link", cable or (port,), f"it runs at {rate}, and both its ends support {best}")


def slow_devices(gbps: Mapping[Port, float]) -> Iterator[Finding]:
    """Of the ports that have the same device and number on several hosts."""
    counts = Counter(filter(None, gbps.values()))
    usual, peers = counts.most_common(1)[0] if counts else (0, 0)
    for port, rate in gbps.items():
        if 0 < rate < usual and 2 * peers > counts.total():
            evidence = f"it runs at {rate:g} Gb/s, and the same port of {peers} other hosts at {usual:g}"
            yield Finding.at("slow_link", (port,), evidence, _BY_DESIGN)


def slow_ports(own_gbps: Mapping[Port, float]) -> Iterator[Finding]:
    """Of one host's ports. It may have a second, slower fabric, but not for one port in many."""
    counts = Counter(filter(None, own_gbps.values()))
    usual, peers = counts.most_common(1)[0] if counts else (0, 0)
    for port, rate in own_gbps.items():
        if 0 < rate < usual and counts[rate] == 1 and peers > 2:
            yield Finding.at("slow_link", (port,), f"it runs at {rate:g} Gb/s, and {peers} other ports at {usual:g}")


def _sort_of(node: Node) -> str:
    """Its model, or else its name without the numbers."""
    return node.model or re.sub(r"\d+", "", node.description or node.name)


def _near(topology: Topology, cable: Cable) -> set[object]:
    if topology.is_trunk(cable):
        return {(end.node, cable.a.node == cable.b.node) for end in cable}
    return {(cable.a.node, _sort_of(topology.by_name[cable.b.node]))}


def _beside(topology: Topology, cable: Cable) -> object:
    """The group of all the host cables of a switch."""
    return "beside", cable.a.node, topology.is_trunk(cable)


def _anywhere(topology: Topology, cable: Cable) -> object:
    return cable.a.node == cable.b.node, *sorted(_sort_of(topology.by_name[end.node]) for end in cable)


def _is_split(topology: Topology, cable: Cable, known: Mapping[Cable, str]) -> bool:
    """A splitter cable makes two 2X links of one socket, which have neighbouring numbers."""
    for node, number in cable:
        other = topology.cable_at.get(Port(node, number + (1 if number % 2 else -1)))
        if topology.is_switch(node) and other and rates.width(known[cable]) == rates.width(known.get(other, "")) == 2:
            return True
    return False
