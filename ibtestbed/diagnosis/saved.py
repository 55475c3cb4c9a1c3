"""Judges saved output, in which a counter is a total since nobody knows when, unless it was read twice."""

from collections.abc import Iterator
from dataclasses import replace

from ibtestbed.diagnosis import errors, manager, peers, totals
from ibtestbed.diagnosis.findings import Finding, causes, link_of
from ibtestbed.diagnosis.outages import DOWNED, is_down, outages, states
from ibtestbed.diagnosis.verdict import Verdict, apart_from, listed, unused_ports
from ibtestbed.fabric import rates
from ibtestbed.fabric.counters import ALL_PORTS, increase
from ibtestbed.fabric.snapshot import Snapshot
from ibtestbed.fabric.topology import Port

_JUDGED = {DOWNED, *(name for names in errors.COUNTERS.values() for name in names)}
_FUNCTION_ADVICE = (
    "The cable has a link. If this is a virtual function, give it GUIDs and the policy Follow or Up, "
    "and see that the subnet manager has virtualization enabled."
)
_MARKED_BAD = "port_rcv_remote_physical_errors"
_UNJUDGED = ("port_rcv_switch_relay_errors", "vl15_dropped")
_UPSTREAM_ADVICE = "The bad cable is further upstream. Run `ibqueryerrors` on the whole fabric, and find PortRcvErrors."
_SILENT_ADVICE = "Find the node with `ibnetdiscover`, beyond the last port of that route. Check that it has not hung."


def judge(snapshot: Snapshot) -> Verdict:
    topology, readings = snapshot.topology, snapshot.ports
    counts = {port: reading.counters for port, reading in readings.items()}
    usual = 0 if snapshot.is_selection else totals.usual_drops(topology, counts, snapshot.checked)
    now = list(_of_states(snapshot))
    # A switch that is down has also made its neighbours count a drop.
    said = {(each.kind, each.where) for each in now}
    counted = (each for each in _of_counters(snapshot, usual) if (each.kind, each.where) not in said)
    findings = totals.join_ends(causes([*now, *counted]), counts, snapshot.switches)
    if not any(each.kind == "bit_errors" for each in findings):
        findings += _from_upstream(snapshot)
    twice = {port: own for port, own in counts.items() if port in snapshot.earlier}
    old = totals.totals(topology, twice, usual)
    odd = peers.odd_links(topology, {cable: topology.rate(cable) for cable in topology.cables})
    with_counters = {port for port, own in counts.items() if not _JUDGED.isdisjoint(own)}
    return Verdict(
        findings=causes(findings),
        past=[each for each in apart_from(findings, old) if not each.kind.endswith("_down")],
        states=len(snapshot.with_state),
        counters=max(len(with_counters), snapshot.checked),
        ports=max(len(with_counters | snapshot.with_state), snapshot.checked),
        managers=len({answer.manager.guid for answer in snapshot.answers if answer.manager}),
        notes=[*(f"Perhaps {each.text}" for each in apart_from(findings, odd)), *_notes(snapshot, usual)],
    )


def _of_states(snapshot: Snapshot) -> Iterator[Finding]:
    topology, readings = snapshot.topology, snapshot.ports
    links = dict.fromkeys(link_of(topology, port) for port in readings)
    down = {link: states(link, readings) for link in links if is_down(topology, link, readings)}
    ends = {link: [readings[end] for end in link if end in readings] for link in down}
    trained = [link for link in down if all(end.physical == "LinkUp" for end in ends[link])]
    # A port goes from Down to Initialize by itself. Only from there on does it need a subnet manager.
    stranded = [link for link in trained if all(end.state != "Down" for end in ends[link])]
    managers = list(manager.of_answers(topology, snapshot.answers))
    if stranded and not snapshot.answers:
        evidence = f"links have trained, and were not made Active ({len(stranded):,} in all)"
        managers.append(manager.missing((str(stranded[0][0]),), evidence))
    for link in stranded if any(each.kind == "sm_missing" for each in managers) else ():
        del down[link]
    yield from managers
    for finding in outages(topology, down, set()):
        own = readings.get(min(finding.ports)) if len(finding.ports) == 1 else None
        is_function = own and (own.state, own.physical) == ("Down", "LinkUp")
        yield replace(finding, own_advice=_FUNCTION_ADVICE) if is_function else finding
    for device in snapshot.vanished:
        yield Finding("node_down", (device,), "the adapter has vanished from its host", frozenset({Port(device, 0)}))
    for route in snapshot.silent:
        evidence = f"the node at the directed route {route} did not answer, so it was not judged"
        yield Finding("node_down", (route,), evidence, frozenset({Port(route, 0)}), _SILENT_ADVICE)
    could_be = {port: own for port, own in snapshot.could_be.items() if link_of(topology, port) not in down}
    yield from peers.below_their_best(topology, could_be)
    yield from peers.slow_links(topology, {each: topology.rate(each) for each in topology.cables if each not in down})
    for own_gbps in snapshot.host_rates_gbps:
        yield from peers.slow_ports(own_gbps)
    for own_gbps in snapshot.device_rates_gbps:
        yield from peers.slow_devices(own_gbps)


def _of_counters(snapshot: Snapshot, usual: int) -> Iterator[Finding]:
    once, gains = {}, {}
    for port, reading in snapshot.ports.items():
        earlier = snapshot.earlier.get(port, {})
        once[port] = {name: value for name, value in reading.counters.items() if name not in earlier}
        gains[port] = {name: increase(value, reading.counters[name]) for name, value in earlier.items()}
        if reading.saturated and port.number != ALL_PORTS:
            yield errors.saturation(port, reading.saturated)
    yield from totals.totals(snapshot.topology, once, usual)
    yield from totals.rises(snapshot.topology, gains)


def _recent(snapshot: Snapshot, counter: str) -> dict[Port, int]:
    """The ports at which it has counted enough to tell: in all, or between two readings."""
    counts = {
        port: increase(snapshot.earlier.get(port, {}).get(counter, 0), reading.counters.get(counter, 0))
        for port, reading in snapshot.ports.items()
        if port.number != ALL_PORTS
    }
    return {port: count for port, count in counts.items() if count >= errors.LEAST_TOTAL}


def _from_upstream(snapshot: Snapshot) -> list[Finding]:
    """A switch that has begun to forward a damaged packet marks its end, and every later port counts that."""
    if not (counts := _recent(snapshot, _MARKED_BAD)):
        return []
    port = max(counts, key=counts.__getitem__)
    evidence = f"{counts[port]:,} packets reached {port} already marked as damaged, by {_MARKED_BAD}"
    return [Finding.at("bit_errors", (port,), evidence, _UPSTREAM_ADVICE)]


def _notes(snapshot: Snapshot, usual: int) -> Iterator[str]:
    topology, readings = snapshot.topology, snapshot.ports
    if snapshot.ethernet:
        yield f"Of the hosts' ports, {snapshot.ethernet:,} cannot be judged: they are in Ethernet mode"
    yield from unused_ports(topology, readings)
    for counter in _UNJUDGED:
        if ports := list(_recent(snapshot, counter)):
            yield f"{counter} is not judged, since it rises on healthy fabrics too. It has counted at {listed(ports)}"
    if snapshot.recovered:
        yield f"These ports were not up at first, and were later: {listed(snapshot.recovered)}"
    if unknown := [port for port, each in readings.items() if each.rate and not rates.gigabits(each.rate)]:
        yield f"The rate of these ports is not known, and was not judged: {listed(unknown)}"
    fell = [
        port
        for port, earlier in snapshot.earlier.items()
        if any(readings[port].counters[name] < value for name, value in earlier.items())
    ]
    if fell:
        yield f"Counters fell at {listed(fell)}. They are taken to have been reset; if not, give the oldest file first"
    if usual >= totals.FLAPS:
        yield f"Most links have gone down {usual:,} times, which is put down to restarts. A second reading would tell"
