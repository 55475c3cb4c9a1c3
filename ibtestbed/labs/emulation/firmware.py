"""What a port's firmware does and ibsim does not: it keeps counters, trains its link, and holds it to its rate."""

import contextlib
import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ibtestbed.agent.folder import release_lock, try_lock
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.counters import WORD_BYTES, Ticks
from ibtestbed.fabric.topology import Cable, Port, Topology, lane_gbps
from ibtestbed.labs.emulation import layout
from ibtestbed.labs.emulation.layout import batch, run
from ibtestbed.labs.emulation.simulator import (
    COUNTERS,
    DISABLED,
    FASTEST_LANE_GBPS,
    LINK_UP,
    MadClient,
    Simulator,
    Subnet,
    within_reach,
)
from ibtestbed.labs.emulation.waiting import Load, waited_shares

_TOOL_TIMEOUT_S = 1.0
# A shaper's bucket holds what its link carries in this time, or a late timer would leave a fast link idle.
_BURST_S, _LEAST_BURST_BYTES, _MOST_BURST_BYTES = 0.002, 32 << 10, 4 << 20


class ToolLock:
    """Keeps the firmware from changing what a tool is using. The tools' wrappers hold the same file shared."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab")
        self._refused_since: float | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Yield whether to go ahead now. It never blocks, and a stopped tool cannot hold the lab up for long."""
        if try_lock(self._file):
            self._refused_since = None
        elif self._refused_since is None:
            self._refused_since = time.monotonic()
        try:
            yield self._refused_since is None or time.monotonic() - self._refused_since > _TOOL_TIMEOUT_S
        finally:
            release_lock(self._file)


class InterfaceTraffic:
    def __init__(self) -> None:
        self._lines: set[str] = set()
        self._totals: dict[str, tuple[int, ...]] = {}

    def since_last(self) -> dict[str, tuple[int, ...]]:
        """The 4-byte words and the packets that each busy interface has received, and then sent."""
        lines, gains = set(Path("/proc/self/net/dev").read_text().splitlines()[2:]), {}
        for line in lines - self._lines:
            name, *values = line.replace(":", " ").split()
            totals = int(values[0]) // 4, int(values[1]), int(values[8]) // 4, int(values[9])
            gains[name] = tuple(map(int.__sub__, totals, self._totals.get(name, (0, 0, 0, 0))))
            self._totals[name] = totals
        self._lines = lines
        return gains


def added(name: str, held: int, amount: int, width_bytes: int) -> int:
    """A counter's new value. It sticks at its maximum, but for PortXmitWait, which begins again as if reset.

    Hardware with so short a tick has 64 bits for it. ibsim has 32, which a long campaign would fill.
    """
    most = (1 << 8 * width_bytes) - 1
    if name.endswith(".PortXmitWait") and held + amount >= most:
        return amount % most
    return min(held + amount, most)


class Counters:
    """Adds traffic and errors to ibsim's counters, so that ``perfquery -R`` and its own count of MADs both stand."""

    def __init__(self, topology: Topology, simulator: Simulator, client: MadClient) -> None:
        self._topology = topology
        self._simulator = simulator
        self._client = client
        self._tools = ToolLock(layout.COUNTER_LOCK)
        self._cables = {layout.bridge_port(topology, cable.a): cable for cable in topology.cables}
        self._traffic = InterfaceTraffic()
        self._owed: defaultdict[Port, Counter[str]] = defaultdict(Counter)
        self._guard = threading.RLock()

    def add(self, port: Port, counter: str, amount: int = 1) -> None:
        if amount:
            with self._guard:
                self._owed[port][counter] += amount

    def lose(self, sender: Port, packets: int, size_bytes: int) -> None:
        """Count packets as sent and not received. The kernel counts a cable at end ``a``, and drops inside it."""
        if sender == self._topology.cable_at[sender].a:
            self._carry(sender, "Xmit", size_bytes // 4, packets)
        else:
            self._carry(self._topology.peer(sender), "Rcv", -(size_bytes // 4), -packets)

    def clear(self, port: Port) -> None:
        with self._guard:
            self._owed.pop(port, None)
            self._simulator.set_counters((port, name, 0) for name in COUNTERS)

    def copy(self, subnet: Subnet) -> bool:
        """Write what is owed into ibsim. Returns False, and writes nothing, while a tool reads the counters."""
        with self._guard, self._tools.turn() as go:
            if go:
                self._count_traffic()
                for source in {within_reach(self._topology, port).node for port in self._owed}:
                    self._settle(source, subnet)
            return go

    def _count_traffic(self) -> None:
        for name, (words_in, packets_in, words_out, packets_out) in self._traffic.since_last().items():
            if cable := self._cables.get(name):
                self._carry(cable.b, "Xmit", words_in, packets_in)
                self._carry(cable.a, "Rcv", words_in, packets_in)
                self._carry(cable.a, "Xmit", words_out, packets_out)
                self._carry(cable.b, "Rcv", words_out, packets_out)

    def _carry(self, port: Port, direction: str, words: int, packets: int) -> None:
        self.add(port, f"Port{direction}Data", words)
        self.add(port, f"Port{direction}Pkts", packets)
        self.add(port, f"PortUnicast{direction}Pkts", packets)

    def _settle(self, source: str, subnet: Subnet) -> None:
        held = {}
        # What cannot be read now stays owed until the next copy.
        with contextlib.suppress(ConnectionError), self._client.at(source):
            for port in self._owed:
                is_reachable = port.node == source or subnet.ports[port].is_active
                if is_reachable and within_reach(self._topology, port).node == source:
                    own = Port(port.node, 0) if self._topology.is_switch(port.node) else port
                    with contextlib.suppress(ConnectionError):
                        held[port] = self._client.counters(subnet.ports[own].lid, port.number)
        values = []
        for port in held:
            owed = self._owed.pop(port)
            for name, (_, width) in COUNTERS.items():
                amount = owed[name.partition(".")[2]]
                if amount > 0:
                    values.append((port, name, added(name, held[port][name], amount, width)))
            for counter, amount in owed.items():
                self.add(port, counter, min(amount, 0))  # A counter never falls, so later packets make up for it.
        self._simulator.set_counters(values)


def _must_change(subnet: Subnet, cable: Cable, removed: frozenset[str]) -> bool:
    ends = [subnet.ports[end] for end in cable]
    if any(end.node in removed for end in cable):
        return ends[0].linked
    if ends[0].linked:
        return any(end.physical != "LinkUp" for end in ends)
    return all(end.physical != "Disabled" for end in ends)


class Links:
    """Trains links. ibsim records a port that ``ibportstate`` disabled, but leaves it Active and sends no trap."""

    def __init__(self, topology: Topology, simulator: Simulator, client: MadClient, counters: Counters) -> None:
        self._topology = topology
        self._simulator = simulator
        self._client = client
        self._counters = counters
        self._tools = ToolLock(layout.PORT_LOCK)
        self._settled: tuple[Subnet | None, frozenset[str]] = None, frozenset()
        self._removed: set[str] = set()

    def plug(self, adapter: str, is_present: bool) -> None:
        """An adapter that is taken off its bus loses its links, and comes back with its counters at zero."""
        ports = self._ports_of(adapter)
        if not is_present:
            self._removed.add(adapter)
        elif adapter in self._removed:
            for port in ports:
                self._counters.clear(port)
            self._removed.discard(adapter)

    def show(self, adapter: str) -> str:
        links = [self._simulator.subnet().ports[port].linked for port in self._ports_of(adapter)]
        if adapter not in self._removed:
            return "present"
        return "going" if any(links) else "removed"

    def train(self, subnet: Subnet, follow: Callable[[Subnet], None]) -> bool:
        """Drop the links that cannot stay up, and raise those that can come up. Returns whether any changed."""
        removed = frozenset(self._removed)
        if subnet is self._settled[0] and removed == self._settled[1]:
            return False
        if not any(_must_change(subnet, cable, removed) for cable in self._topology.cables):
            self._settled = subnet, removed
            return False
        with self._tools.turn() as go:
            if not go:
                return False
            subnet = self._simulator.subnet()
            # Packets must stop before a port reads as Down.
            follow(subnet)
            for cable in self._topology.cables:
                if not _must_change(subnet, cable, removed):
                    continue
                if subnet.ports[cable.a].linked:
                    # With no slot free in ibsim, the link is dropped on a later turn.
                    with contextlib.suppress(ConnectionRefusedError):
                        self._drop(subnet, cable)
                else:
                    self._simulator.relink(cable.a)
        return True

    def _negotiate(self, reset: Port) -> None:
        """ibsim gives a link the rate of whichever end was last set, so the far end takes on the reset end's."""
        far = self._topology.peer(reset)
        near = within_reach(self._topology, far)
        with contextlib.suppress(ConnectionError):
            with self._client.at(reset.node):
                masks = self._client.enabled_rates(reset.number)
                if near != far:  # Only this cable leads there, and it carries nothing while Polling.
                    self._client.set_physical(reset.number, LINK_UP)
            with self._client.at(near.node):
                self._client.enable_rates(far.number, None if near == far else near.number, masks)

    def _ports_of(self, adapter: str) -> list[Port]:
        names = [node.name for node in self._topology.adapters]
        if adapter not in names:
            raise InputError(unknown("adapter", adapter, names))
        return self._topology.ports_of(adapter)

    def _drop(self, subnet: Subnet, cable: Cable) -> None:
        """``Unlink`` sends the traps but leaves both ends Polling, so a disabled end is disabled again."""
        disabled = [within_reach(self._topology, end) for end in cable if subnet.ports[end].physical == "Disabled"]
        for end in cable:
            if subnet.ports[end].physical == "Polling" and within_reach(self._topology, end) == end:
                self._negotiate(end)
        first, *others = disabled or [cable.a]
        with self._client.at(first.node):
            self._simulator.unlink(cable.a)
            if disabled:
                self._client.set_physical(first.number, DISABLED)
        for end in others:
            with self._client.at(end.node):
                self._client.set_physical(end.number, DISABLED)
        for end in cable:
            self._counters.add(end, "LinkDownedCounter")


class Shapers:
    """Holds each port to its rate. ``interface`` gives a port's interface, and the host whose namespace has it."""

    def __init__(
        self, topology: Topology, counters: Counters, interface: Callable[[Port], tuple[str, str | None]]
    ) -> None:
        self._interface = interface
        self._topology = topology
        self._counters = counters
        self._links: dict[Port, float] = {}
        self._ticks = Ticks(topology)
        self._ticks_s: dict[Port, float | None] = {}
        self._caps: Mapping[Port, float] = {}
        self._rates: dict[Port, int] = {}
        self._guard = threading.Lock()
        self._ports = {layout.bridge_port(topology, p): p for p in topology.cable_at if topology.is_switch(p.node)}
        self._traffic, self._counted_at = InterfaceTraffic(), time.monotonic()

    def follow(self, subnet: Subnet, cables: Sequence[Cable]) -> None:
        """Take the rates from the subnet. A link that is faster than ibsim can say keeps its lead."""
        leads = {cable: max(1, lane_gbps(self._topology.rate(cable)) / FASTEST_LANE_GBPS) for cable in cables}
        full_bps = {end: subnet.ports[end].rate_gbps * leads[cable] * 1e9 for cable in cables for end in cable}
        self._links = {end: rate / self._topology.slowdown for end, rate in full_bps.items()}
        self._ticks_s = {end: self._ticks.length_s(end, subnet.ports[end].rate) for end in self._links}
        self._apply()

    def cap(self, caps: Mapping[Port, float]) -> None:
        self._caps = caps
        self._apply()

    def rate_bps(self, port: Port) -> float:
        """The port's rate as the kernel has it."""
        name, host = self._interface(port)
        shown = run("tc", "-json", "qdisc", "show", "dev", name, node=host)
        return float(json.loads(shown)[0]["options"]["rate"]) * 8

    def count_waits(self) -> None:
        """Add to PortXmitWait of the ports that feed a full queue, where a switch would hold back credits."""
        then, self._counted_at = self._counted_at, time.monotonic()
        span_s = self._counted_at - then
        for fed, share in waited_shares(self._loads(span_s)).items():
            if tick_s := self._ticks_s.get(port := self._topology.peer(fed)):
                self._counters.add(port, "PortXmitWait", round(share * span_s / (tick_s * self._topology.slowdown)))

    def _loads(self, span_s: float) -> dict[Port, Load]:
        """The load of each switch's port that has moved a packet since the last look."""
        moved = {name: gain for name, gain in self._traffic.since_last().items() if name in self._ports}
        loads = {}
        for queue in json.loads(run("tc", "-json", "-stats", "qdisc")) if moved else ():
            if queue["dev"] in moved and (rate_bps := self._rates.get(port := self._ports[queue["dev"]])):
                received_words, _, sent_words, _ = moved[queue["dev"]]
                loads[port] = Load(
                    received_bytes=WORD_BYTES * received_words,
                    sent_bytes=WORD_BYTES * sent_words,
                    queued_bytes=queue["backlog"],
                    most_received_bytes=self._rates.get(self._topology.peer(port), 0) / 8 * span_s,
                    most_sent_bytes=rate_bps / 8 * span_s,
                )
        return loads

    def _apply(self) -> None:
        with self._guard:
            rates = {port: round(min(rate, self._caps.get(port, rate))) for port, rate in self._links.items()}
            changed = [port for port, rate in rates.items() if rate != self._rates.get(port)]
            lines: defaultdict[str | None, list[str]] = defaultdict(list)
            for port in changed:
                name, host = self._interface(port)
                # InfiniBand does not drop under load, so the queue is deeper than TCP will fill.
                burst = min(max(_LEAST_BURST_BYTES, round(rates[port] / 8 * _BURST_S)), _MOST_BURST_BYTES)
                lines[host].append(f"qdisc replace dev {name} root tbf rate {rates[port]}bit burst {burst} limit 16m")
            for host, own in lines.items():
                batch("tc", own, host)
            self._rates = rates
