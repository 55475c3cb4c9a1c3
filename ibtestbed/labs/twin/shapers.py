"""Holds each port to its link's rate, and counts the waiting that a full link would cause on InfiniBand."""

import json
import threading
import time
from collections.abc import Mapping

from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.counters import Counters, interface_totals
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.programs import batch, run

_FULL_BYTES = 2 * layout.MTU  # A longer queue has used up its credits. TCP keeps only a few packets in one.
_TICK_S = 4e-9 * layout.RATE_SCALE
_FEEDING = 0.1  # Of what the full port sends.


class Shapers:
    def __init__(self, topology: Topology, counters: Counters) -> None:
        self._topology = topology
        self._counters = counters
        self._links = dict.fromkeys(topology.cable_at, topology.rate_gbps * 1e9 / layout.RATE_SCALE)
        self._caps: Mapping[Port, float] = {}
        self._rates: dict[Port, int] = {}
        self._guard = threading.Lock()
        self._seen = time.monotonic(), interface_totals()
        self._apply()

    def follow(self, subnet: Subnet) -> None:
        self._links = {port: subnet.ports[port].rate_gbps * 1e9 / layout.RATE_SCALE for port in self._links}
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
        (then, before), (now, totals) = self._seen, (time.monotonic(), interface_totals())
        self._seen = now, totals
        backlogs = {each["dev"]: each["backlog"] for each in json.loads(run("tc", "-json", "-stats", "qdisc"))}
        waiting = set()
        for switch in self._topology.switches:
            ports = {port: self._name(port) for port in self._topology.ports_of(switch.name)}
            for full, name in ports.items():
                if backlogs[name] > _FULL_BYTES:
                    least = _FEEDING * (totals[name][2] - before[name][2])
                    waiting |= {p for p, own in ports.items() if p != full and totals[own][0] - before[own][0] > least}
        for port in waiting:
            self._counters.add(self._topology.peer(port), "PortXmitWait", round((now - then) / _TICK_S))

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
        return layout.interface(self._topology, port)

    def _host(self, port: Port) -> str | None:
        return None if self._topology.is_switch(port.node) else port.node
