"""Judges saved output, in which a counter is a total since nobody knows when, unless it was read twice."""

from collections.abc import Iterator, Mapping
from statistics import median_low

from ibtestbed.diagnosis import errors, manager
from ibtestbed.diagnosis.findings import Finding, Link, causes, link_of
from ibtestbed.diagnosis.outages import DOWNED, is_down, outages, states
from ibtestbed.diagnosis.peers import slow_links, slow_ports
from ibtestbed.fabric.capture import Snapshot
from ibtestbed.fabric.counters import WORD_BYTES, increase
from ibtestbed.fabric.topology import Port, Topology

_FLAPS, _MANY = 3, 8
# A link sends about ten words in a tick, so at this share of its words a port has waited as long as it has sent.
_WAIT_A_WORD, _LEAST_WAIT = 0.1, 10**6


def judge(snapshot: Snapshot) -> list[Finding]:
    return causes(_findings(snapshot))


def totals(topology: Topology, counts: Mapping[Port, Mapping[str, int]], verb: str = "is") -> Iterator[Finding]:
    links: dict[Link, dict[Port, Mapping[str, int]]] = {}
    for port, own in counts.items():
        links.setdefault(link_of(topology, port), {})[port] = own
    # A host that reboots forgets its own count, and a fabric that was restarted has the same everywhere.
    drops = {link: min(counted) for link, ends in links.items() if (counted := _drops(ends))}
    usual = median_low(drops.values()) if len(drops) >= _MANY else 0
    for link, ends in links.items():
        yield from errors.errors(link, ends, errors.LEAST_TOTAL, verb)
        if drops.get(link, 0) >= usual + _FLAPS:
            evidence = f"{DOWNED} {verb} {drops[link]:,}" + f", and {usual} on most links" * bool(usual)
            yield Finding.at("link_flap", link, evidence)
        for port, own in ends.items():
            wait, words = own.get("port_xmit_wait", 0), own.get("port_xmit_data", 0) // WORD_BYTES
            if words and wait >= max(_LEAST_WAIT, _WAIT_A_WORD * words):
                evidence = f"port_xmit_wait {verb} {wait:,} at {port}, for {words:,} words sent"
                yield Finding.at("congestion", link, evidence)


def _drops(ends: Mapping[Port, Mapping[str, int]]) -> list[int]:
    return [own[DOWNED] for own in ends.values() if DOWNED in own]


def _findings(snapshot: Snapshot) -> Iterator[Finding]:
    topology, readings = snapshot.topology, snapshot.ports
    is_managed = all(each and each.state == "MASTER" for each in snapshot.managers[-1:])
    links = dict.fromkeys(link_of(topology, port) for port in readings)
    down = {link: states(link, readings) for link in links if is_down(topology, link, readings)}
    stranded = [link for link in down if all(readings[end].physical == "LinkUp" for end in link if end in readings)]
    if not is_managed:
        yield manager.missing((), "sminfo got no answer from a master")
    elif stranded and not snapshot.managers:
        yield manager.missing((str(stranded[0][0]),), f"{len(stranded)} links have trained, and none was made Active")
    if not (is_managed and snapshot.managers):
        down = {link: evidence for link, evidence in down.items() if link not in stranded}
    masters = [each.guid for each in snapshot.managers if each and each.state == "MASTER"]
    if is_managed and masters and masters[0] != masters[-1]:
        yield manager.changed(topology, masters[0], masters[-1])
    yield from outages(topology, down, set())
    for device in snapshot.vanished:
        yield Finding("node_down", (device,), "the adapter has vanished from its host", frozenset({Port(device, 0)}))
    yield from slow_links(topology, {cable: topology.rate(cable) for cable in topology.cables if cable not in down})
    yield from slow_ports({port: rate for port, rate in snapshot.own_rates_gbps.items() if readings[port].is_up})
    once = {port: reading.counters for port, reading in readings.items() if port not in snapshot.earlier}
    twice = {
        port: {
            name: increase(value, readings[port].counters[name])
            for name, value in own.items()
            if name in readings[port].counters
        }
        for port, own in snapshot.earlier.items()
    }
    yield from totals(topology, once)
    yield from totals(topology, twice, "rose by")
    yield from (errors.saturation(port, each.saturated) for port, each in readings.items() if each.saturated)
