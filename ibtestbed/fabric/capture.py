"""Whatever saved output of the InfiniBand tools says of a fabric, put together."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from ibtestbed.fabric import counters, sysfs
from ibtestbed.fabric.counters import Counts, Place
from ibtestbed.fabric.listing import Listing
from ibtestbed.fabric.naming import make_topology, short_name
from ibtestbed.fabric.status import LocalPort, SubnetManager, parse_ibstat, parse_sminfo
from ibtestbed.fabric.sweep import Reading
from ibtestbed.fabric.tables import parse_tables
from ibtestbed.fabric.topology import Port, Topology

_LONGEST_LINE = 1000  # No tool's is longer.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_VANISHED = re.compile(r"stat of IB device '(.*?)' failed")


def clean(text: str) -> str:
    """Of what a terminal adds."""
    return "\n".join(_COLOUR.sub("", line[:_LONGEST_LINE]) for line in text.replace("\xa0", " ").splitlines())


@dataclass(frozen=True)
class Snapshot:
    topology: Topology
    ports: dict[Port, Reading]  # As last read.
    earlier: dict[Port, dict[str, int]]  # The first reading of each counter that was read twice.
    own_rates_gbps: dict[Port, float]  # Of the ports that a host listed as its own.
    managers: list[SubnetManager | None]  # Each answer to sminfo.
    vanished: list[str]  # Adapters.


@dataclass
class Capture:
    listing: Listing = field(default_factory=Listing)
    _found: Counter[str] = field(default_factory=Counter)
    _counts: list[tuple[Place, str, Counts]] = field(default_factory=list)
    _ibstat: list[LocalPort] = field(default_factory=list)
    _sysfs: list[tuple[Port, Reading]] = field(default_factory=list)
    _managers: list[SubnetManager | None] = field(default_factory=list)
    _vanished: list[str] = field(default_factory=list)
    _flaws: list[str] = field(default_factory=list)

    def read(self, raw: str) -> bool:
        """False if it is no tool's output."""
        text, alone = clean(raw), Listing()
        for listing in (alone, self.listing):
            listing.read(text)
        blocks, errors = counters.parse_perfquery(text), counters.parse_ibqueryerrors(text)
        own, files = parse_ibstat(text), sysfs.parse_ports(text)
        managers = [parse_sminfo(line) for line in text.splitlines() if re.match(r"\s*sminfo: (sm lid|iberror)", line)]
        self._counts += [*blocks, *((place, "Port", counts) for place, counts in errors)]
        self._ibstat += [port for port in own if port.is_infiniband]
        self._sysfs += [(Port(*port), reading) for port, reading in files.items()]
        self._managers += managers
        self._vanished += _VANISHED.findall(text)
        checked = re.search(r"(\d+) ports checked", text)
        found = {
            "listed nodes": len(alone.nodes),
            "sets of counters": len(blocks) + (int(checked[1]) if checked else len(errors)),
            "ports of a host": len(own) + len(files),
            "answers of sminfo": len(managers),
            "forwarding tables": len(parse_tables(text)),
        }
        self._found += Counter(found)
        if errors and not checked:
            self._flaws.append("the output of ibqueryerrors lacks its summary")
        if any(
            kind in ("Port", "Port extended") and "port_rcv_pkts" not in counts.values for _, kind, counts in blocks
        ):
            self._flaws.append("a port's counters end too soon")
        if len(re.findall(r"(?m)^\s*Port \d+:", text)) > len(own) > 0:
            self._flaws.append("a port of ibstat's lacks its last lines")
        return any(found.values())

    @property
    def contents(self) -> str:
        return "; ".join(f"{what}: {count:,}" for what, count in self._found.items())

    def flaw(self) -> str:
        """Why the text is cut short, if it is."""
        return self.listing.flaw() or next(iter(self._flaws), "")

    def snapshot(self) -> Snapshot:
        listing, topology = self.listing, make_topology(self.listing, {}, {})
        ports = {}
        for (guid, number), (state, physical) in listing.states.items():
            port = Port(topology.by_guid[guid].name, number)
            rate = topology.rate(topology.cable_at[port]) if port in topology.cable_at and state != "Down" else ""
            ports[port] = Reading(0, state, physical, rate)
        series: dict[Port, dict[str, list[Counts]]] = {}
        for place, kind, counts in self._counts:
            series.setdefault(self._port_at(place, topology), {}).setdefault(kind, []).append(counts)
        rates = {}
        for own in self._ibstat:
            port = self._port_at(Place(own.number, None, own.node_guid, own.device), topology)
            ports[port], rates[port] = Reading(0, own.state, own.physical_state), own.rate_gbps
        for port, reading in self._sysfs:
            ports[port] = reading
            rates[port] = reading.rate_gbps
            series.setdefault(port, {}).setdefault("sysfs", []).append(Counts(reading.counters, reading.saturated))
        earlier: dict[Port, dict[str, int]] = {}
        for port, kinds in series.items():
            last = Counts()
            for _, readings in sorted(kinds.items()):  # The 64-bit set comes after the other, and so stands.
                last = readings[-1].over(last)
                if len(readings) > 1:
                    earlier.setdefault(port, {}).update(dict.fromkeys(readings[-1].values, 0) | readings[0].values)
            ports[port] = replace(ports.get(port, Reading(0, "Active")), counters=last.values, saturated=last.saturated)
        return Snapshot(topology, ports, earlier, rates, self._managers, self._vanished)

    def _port_at(self, place: Place, topology: Topology) -> Port:
        guid = self.listing.lids.get(place.lid or 0, (place.guid, 0))[0]
        if node := topology.by_guid.get(guid or 0) or topology.by_port_guid.get(guid or 0):
            return Port(node.name, place.number)
        if place.guid is None:
            return Port(f"lid-{place.lid}" if place.lid else "port", place.number)
        return Port(short_name(place.description) or f"{place.guid:#018x}", place.number)
