"""Holds each port to its link's rate, and counts the waiting that a full link would cause on InfiniBand."""

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from ibtestbed.fabric.rates import lane_gbps
from ibtestbed.fabric.ticks import Ticks
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.counters import Counters, Traffic
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.netfile import FASTEST_LANE_GBPS
from ibtestbed.labs.twin.programs import batch, run

_FULL_BYTES = 2 * layout.MTU  # A longer queue has used up its credits. TCP keeps only a few packets in one.
_FEEDING = 0.1  # Of what the full port sends.


class Shapers:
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
        self._traffic, self._counted_at = Traffic(), time.monotonic()

    def follow(self, subnet: Subnet, cables: Sequence[Cable]) -> None:
        """A link that is faster than ibsim can say keeps its lead."""
        leads = {cable: max(1, lane_gbps(self._topology.rate(cable)) / FASTEST_LANE_GBPS) for cable in cables}
        self._links = {
            end: subnet.ports[end].rate_gbps * leads[cable] * 1e9 / layout.RATE_SCALE
            for cable in cables
            for end in cable
        }
        self._ticks_s = {end: self._ticks.length_s(end, subnet.ports[end].rate) for end in self._links}
        self._apply()

    def cap(self, caps: Mapping[Port, float]) -> None:
        self._caps = caps
        self._apply()

    def rate_bps(self, port: Port) -> float:
        """As the kernel has it."""
        shown = run("tc", "-json", "qdisc", "show", "dev", self._name(port), node=self._host(port))
        return float(json.loads(shown)[0]["options"]["rate"]) * 8

    def count_waits(self) -> None:
        """The twin queues where a switch would hold back credits, so the ports that feed a full queue are waiting."""
        then, now = self._counted_at, time.monotonic()
        self._counted_at = now
        moved = {self._ports[name]: gain for name, gain in self._traffic.since_last().items() if name in self._ports}
        waiting = set()
        for queue in json.loads(run("tc", "-json", "-stats", "qdisc")) if moved else ():
            if queue["backlog"] > _FULL_BYTES and (full := self._ports.get(queue["dev"])) in moved:
                least = _FEEDING * moved[full][2]
                waiting |= {p for p, gain in moved.items() if p.node == full.node and p != full and gain[0] > least}
        for port in map(self._topology.peer, waiting):
            if tick_s := self._ticks_s.get(port):
                self._counters.add(port, "PortXmitWait", round((now - then) / (tick_s * layout.RATE_SCALE)))

    def _apply(self) -> None:
        with self._guard:
            rates = {port: round(min(rate, self._caps.get(port, rate))) for port, rate in self._links.items()}
            changed = [port for port, rate in rates.items() if rate != self._rates.get(port)]
            for host in set(map(self._host, changed)):
                # InfiniBand does not drop under load, so the queue is deeper than TCP will fill.
                line = "qdisc replace dev {} root tbf rate {}bit burst 32k limit 16m"
                batch("tc", (line.format(self._name(p), rates[p]) for p in changed if self._host(p) == host), host)
            self._rates = rates

    def _name(self, port: Port) -> str:
        return self._interface(port)[0]

    def _host(self, port: Port) -> str | None:
        return self._interface(port)[1]
