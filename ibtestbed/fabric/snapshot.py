"""Whatever saved output of the InfiniBand tools says of a fabric, put together port by port."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from ibtestbed.fabric.capture import Capture
from ibtestbed.fabric.counters import ALL_PORTS, Counts
from ibtestbed.fabric.error_lists import ErrorList
from ibtestbed.fabric.identities import Identities
from ibtestbed.fabric.messages import Answer
from ibtestbed.fabric.naming import make_topology
from ibtestbed.fabric.sweep import Reading
from ibtestbed.fabric.topology import Port, Topology

_DOWNED = "link_downed_counter"
# A port's counters each time that they were read, by the tool and the host that read them. Only these can be set
# against each other: two tools, or two hosts, may have read at the same moment.
_Series = defaultdict[Port, defaultdict[tuple[str, str], list[Counts]]]


@dataclass
class Snapshot:
    topology: Topology
    answers: list[Answer]
    vanished: list[str]  # Adapters.
    silent: list[str]  # Nodes, by directed route.
    ports: dict[Port, Reading] = field(default_factory=dict)  # As last read. Port 255 is the sum of a switch's ports.
    with_state: set[Port] = field(default_factory=set)  # Of the others only counters were read.
    earlier: dict[Port, dict[str, int]] = field(default_factory=dict)  # The first reading of what was read twice.
    could_be: dict[Port, tuple[str, str]] = field(default_factory=dict)  # Its rate, and the best that both ends have.
    host_rates_gbps: list[dict[Port, float]] = field(default_factory=list)  # Of each host's own ports that are up,
    device_rates_gbps: list[dict[Port, float]] = field(default_factory=list)  # and of each device on all hosts.
    recovered: list[Port] = field(default_factory=list)  # A host listed them as not up, and later as up.
    ethernet: int = 0  # Ports.
    switches: set[str] = field(default_factory=set)  # Those that ibqueryerrors shows to be.
    checked: int = 0  # The ports that ibqueryerrors read, of which it lists only those with errors.
    is_selection: bool = False  # It has listed some, and not said of how many.


def snapshot(capture: Capture) -> Snapshot:
    listing, topology = capture.listing, make_topology(capture.listing, {}, {})
    identities = Identities(capture, topology)
    vanished = [identities.adapter(origin, device) for origin, device in capture.vanished]
    found = Snapshot(topology, capture.answers, vanished, list(dict.fromkeys(capture.silent)))
    for (guid, number), (state, physical) in listing.states.items():
        port = Port(topology.by_guid[guid].name, number)
        rate = topology.rate(topology.cable_at[port]) if port in topology.cable_at and state != "Down" else ""
        found.ports[port] = Reading(0, state, physical, rate)
        if (best := listing.could_be.get((guid, number))) and state != "Down" and rate in ("", best[0]):
            found.could_be[port] = best
    found.with_state.update(found.ports)
    series: _Series = defaultdict(lambda: defaultdict(list))
    for origin, place, kind, counts in capture.counters:
        series[identities.of_place(origin, place)][kind, origin.host].append(counts)
    _add_error_lists(found, capture, identities, series)
    _add_hosts(found, capture, identities, series)
    itemised = {port.node for port in series if port.number != ALL_PORTS}
    for port, own in series.items():
        if port.number != ALL_PORTS or port.node not in itemised:
            _add_counters(found, port, own)
    return found


def _add_error_lists(found: Snapshot, capture: Capture, identities: Identities, series: _Series) -> None:
    before: dict[str, ErrorList] = {}
    for origin, run in capture.error_lists:
        # A port that the run before did not list had counted nothing then.
        was_clean = origin.host in before and _is_same_fabric(before[origin.host], run)
        for place, counts in run.ports.items():
            port = identities.of_place(origin, place)
            readings = series[port]["errors" if run.has_errors else "traffic", origin.host]
            readings += [Counts(), counts] if was_clean and not readings else [counts]
            found.switches.update([port.node] if place.guid in run.switches else [])
            if link := run.links.get(place):
                if link.could_be:
                    found.could_be[port] = link.rate, link.could_be
                if link.state != "Down" or link.physical == "Disabled" or _DOWNED in counts.values:
                    found.ports[port] = Reading(0, link.state, link.physical, link.rate)
                    found.with_state.add(port)
        if run.has_errors:
            before[origin.host] = run
            found.checked = max(found.checked, 0 if run.missing else run.checked or 0)
            found.is_selection |= run.checked is None or bool(run.missing)


def _is_same_fabric(first: ErrorList, second: ErrorList) -> bool:
    """Each rail may be a subnet of its own, with a list of its own."""
    if not first.checked or first.missing or 2 * first.checked < (second.checked or 0):
        return False
    return not first.ports or not first.ports.keys().isdisjoint(second.ports)


def _add_hosts(found: Snapshot, capture: Capture, identities: Identities, series: _Series) -> None:
    last: dict[Port, tuple[int, str, float]] = {}
    for place, (_, ports) in enumerate(capture.hosts):
        for own in ports:
            if not own.is_infiniband:
                found.ethernet += 1
                continue
            port = identities.of_own(place, own)
            if own.reading.counters:
                series[port]["sysfs", ""].append(Counts(own.reading.counters, own.reading.saturated))
            if not own.has_state:
                continue
            before = found.ports.get(port) if port in last else None
            if before and not before.is_up and own.reading.is_up:
                found.recovered.append(port)
            is_unused = own.reading.is_unused and not (before and before.physical == "LinkUp")
            found.ports[port] = Reading(0, own.reading.state, own.reading.physical, is_unused=is_unused)
            found.with_state.add(port)
            last[port] = place, f"{own.device}:{own.number}", own.rate_gbps
    by_host: defaultdict[int, dict[Port, float]] = defaultdict(dict)
    by_device: defaultdict[str, dict[Port, float]] = defaultdict(dict)
    for port, (place, device, rate_gbps) in last.items():
        if found.ports[port].is_up:
            by_host[place][port] = by_device[device][port] = rate_gbps
    found.host_rates_gbps, found.device_rates_gbps = list(by_host.values()), list(by_device.values())


def _add_counters(found: Snapshot, port: Port, series: dict[tuple[str, str], list[Counts]]) -> None:
    """Where several tools have read a counter, the highest reading stands. Of equal ones, the 64-bit set's does."""
    best: dict[str, list[Counts]] = {}
    for _, readings in sorted(series.items(), key=lambda each: (len(each[1]) > 1, each[0])):
        for name, value in readings[-1].values.items():
            if name not in best or value >= best[name][-1].values[name]:
                best[name] = readings
    values = {name: readings[-1].values[name] for name, readings in best.items()}
    saturated = tuple(name for name, readings in best.items() if name in readings[-1].saturated)
    found.ports[port] = replace(found.ports.get(port, Reading(0, "Active")), counters=values, saturated=saturated)
    if earlier := {name: readings[0].values.get(name, 0) for name, readings in best.items() if len(readings) > 1}:
        found.earlier[port] = earlier
