"""Judges counters that were not watched: totals since nobody knows when, or what they gained between two readings."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from statistics import median_low

from ibtestbed.diagnosis import errors
from ibtestbed.diagnosis.findings import Finding, Link, link_of
from ibtestbed.diagnosis.outages import DOWNED
from ibtestbed.fabric.counters import ALL_PORTS
from ibtestbed.fabric.ticks import WAIT, Ticks
from ibtestbed.fabric.topology import Port, Topology

FLAPS = 3
_FLAPS_OF_LATE, _MANY, _LEAST_WAIT = 2, 8, 10**6
_MOST_NAMED = 8
_RESTART_ADVICE = "Unless it was switched off on purpose, look in its log for a loss of power or a restart."
_DROP_ADVICE = "Unless a node at one end was restarted, check the cable."
_SUM_ADVICE = "Find the port, with all the lines of `ibqueryerrors`, or with `perfquery -a -l`."

Counters = Mapping[Port, Mapping[str, int]]


def totals(topology: Topology, counts: Counters, usual: int | None = None) -> Iterator[Finding]:
    """``usual`` is how often most links have gone down, if the counts do not show that themselves."""
    usual = usual_drops(topology, counts, 0) if usual is None else usual
    # A switch stands out only among the rest, however few they are.
    restarts = _restarts(topology, counts, max(usual, _median_drops(topology, counts)), with_hosts=False)
    yield from _judge(topology, counts, "is", restarts, usual + FLAPS, f", and {usual} on most links" * bool(usual))


def rises(topology: Topology, gains: Counters) -> Iterator[Finding]:
    restarts = _restarts(topology, gains, 0, with_hosts=True)
    yield from _judge(topology, gains, "rose by", restarts, _FLAPS_OF_LATE, "")
    explained = {cable for _, cables, _ in restarts for cable in cables}
    for link, ends in _by_link(topology, gains).items():
        if (drops := max(_drops(ends), default=0)) and link not in explained:
            yield Finding.at(
                "link_down", link, f"it went down between the readings: {DOWNED} rose by {drops:,}", _DROP_ADVICE
            )


def usual_drops(topology: Topology, counts: Counters, checked: int) -> int:
    """How often most links have gone down: a fabric that was restarted has the same everywhere.

    ``checked`` ports were read by a tool that leaves out those that count nothing.
    """
    drops = [min(counted) for ends in _by_link(topology, counts).values() if (counted := _drops(ends))]
    links = len(topology.cables) if checked and topology.cables else checked
    drops += [0] * min(links - len(drops), len(drops) + _MANY)
    return median_low(drops) if len(drops) >= _MANY else 0


def join_ends(findings: Collection[Finding], counts: Counters, switches: Collection[str]) -> list[Finding]:
    """With no listing, a cable that flaps is found at both its ends.

    Where as many ports of switches as of adapters have gone down equally often, the former are the latter's far ends.
    """
    alike: defaultdict[int, list[Finding]] = defaultdict(list)
    kept = []
    for finding in findings:
        if finding.kind == "link_flap" and len(finding.ports) == 1 and min(finding.ports) in counts:
            alike[counts[min(finding.ports)][DOWNED]].append(finding)
        else:
            kept.append(finding)
    for group in alike.values():
        far = sorted(min(finding.ports) for finding in group if min(finding.ports).node in switches)
        if 2 * len(far) != len(group) or len(far) > _MOST_NAMED:
            kept += group
            continue
        guess = f"; its far end is likely {'one of ' * (len(far) > 1)}{', '.join(map(str, far))}, with the same count"
        kept += [
            replace(finding, evidence=finding.evidence + guess, ports=finding.ports | set(far))
            for finding in group
            if min(finding.ports).node not in switches
        ]
    return kept


def _judge(
    topology: Topology,
    counts: Counters,
    verb: str,
    restarts: list[tuple[Finding, list[Link], int]],
    flaps: int,
    but: str,
) -> Iterator[Finding]:
    yield from (finding for finding, _, _ in restarts)
    restarted = {cable: times for _, cables, times in restarts for cable in cables}
    ticks = Ticks(topology)
    for link, ends in _by_link(topology, counts).items():
        # What was on its way to a node that went off is discarded.
        found = errors.errors(link, ends, errors.LEAST_TOTAL, verb)
        yield from (finding for finding in found if finding.kind != "discards" or link not in restarted)
        # A host that reboots forgets its own count, so both ends must have counted.
        drops = min(_drops(ends), default=0)
        if drops >= max(flaps, restarted.get(link, 0) + _FLAPS_OF_LATE):
            yield Finding.at("link_flap", link, f"{DOWNED} {verb} {drops:,}{but}")
        for port, own in ends.items():
            wait, sent = own.get(WAIT, 0), own.get("port_xmit_data", 0)
            if sent and wait >= _LEAST_WAIT and wait * ticks.size_bytes(port) >= sent:
                evidence = f"{WAIT} {verb} {wait:,} at {port}, in ticks of {ticks.size_bytes(port)} bytes"
                yield Finding.at("congestion", link, f"{evidence}, for {sent:,} bytes sent")
    for port, own in counts.items():
        if port.number == ALL_PORTS:
            yield from _of_a_sum(port, own, verb)


def _of_a_sum(port: Port, own: Mapping[str, int], verb: str) -> Iterator[Finding]:
    """Its counts may be of different cables, so none explains another."""
    found = list(errors.errors((port,), {port: own}, errors.LEAST_TOTAL, verb))
    if own.get(DOWNED, 0) >= FLAPS:
        found.append(Finding.at("link_flap", (port,), f"{DOWNED} {verb} {own[DOWNED]:,} at {port}"))
    for place, finding in enumerate(found):
        evidence = finding.evidence.replace(f" at {port}", "") + ", summed over all its ports"
        yield Finding(
            finding.kind, (port.node,), evidence, frozenset({Port(port.node, ALL_PORTS + place)}), _SUM_ADVICE
        )


def _restarts(
    topology: Topology, counts: Counters, usual: int, with_hosts: bool
) -> list[tuple[Finding, list[Link], int]]:
    """The nodes whose neighbours have all counted more drops than usual: the finding, the cables, and how many."""
    far_ends: defaultdict[tuple[bool, str], list[Port]] = defaultdict(list)
    for port in topology.cable_at:
        if with_hosts or topology.is_switch(port.node):
            far_ends[topology.is_switch(port.node), port.node.partition("/")[0]].append(topology.peer(port))
    found = []
    explained: set[Link] = set()
    for (is_switch, name), ends in sorted(far_ends.items(), key=lambda each: (not each[0][0], -len(each[1]))):
        # A SHARP aggregation node restarts with its switch, and forgets its count.
        neighbours = [end for end in ends if not topology.by_name[end.node].is_in_a_switch]
        times = min((counts.get(end, {}).get(DOWNED, 0) for end in neighbours), default=0)
        cables: list[Link] = [topology.cable_at[end] for end in ends]
        if len(neighbours) > 1 and times > usual and not explained.issuperset(cables):
            explained.update(cables)
            often = "once" if times == 1 else f"{times:,} times"
            evidence = f"it was off for a while: all {len(cables)} of its cables have gone down {often} or more"
            # It stands at port 0, so that it hides no fault of one of those cables.
            kind = "switch_down" if is_switch else "node_down"
            found.append((Finding(kind, (name,), evidence, frozenset({Port(name, 0)}), _RESTART_ADVICE), cables, times))
    return found


def _median_drops(topology: Topology, counts: Counters) -> int:
    return median_low([min(counts.get(end, {}).get(DOWNED, 0) for end in cable) for cable in topology.cables] or [0])


def _by_link(topology: Topology, counts: Counters) -> dict[Link, dict[Port, Mapping[str, int]]]:
    links: dict[Link, dict[Port, Mapping[str, int]]] = {}
    for port, own in counts.items():
        if port.number != ALL_PORTS:
            links.setdefault(link_of(topology, port), {})[port] = own
    return links


def _drops(ends: Counters) -> list[int]:
    return [own[DOWNED] for own in ends.values() if DOWNED in own]
