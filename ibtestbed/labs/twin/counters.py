"""Copies what the data plane carried into ibsim's port counters."""

import contextlib
import threading
from collections import Counter, defaultdict
from pathlib import Path

from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.twin import layout, mad
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.simulator import Simulator
from ibtestbed.labs.twin.toollock import ToolLock


def interface_totals() -> dict[str, tuple[int, int, int, int]]:
    """For each interface: 4-byte words and packets received, then sent."""
    totals = {}
    for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]:
        name, _, columns = line.partition(":")
        values = columns.split()
        totals[name.strip()] = (int(values[0]) // 4, int(values[1]), int(values[8]) // 4, int(values[9]))
    return totals


class Counters:
    """Adds to what ibsim holds, so that ``perfquery -R`` and ibsim's own count of MADs both stand."""

    def __init__(self, topology: Topology, simulator: Simulator, client: mad.Client) -> None:
        self._topology = topology
        self._simulator = simulator
        self._client = client
        self._tools = ToolLock(layout.COUNTER_LOCK)
        self._interfaces = {cable: layout.interface(topology, cable.a) for cable in topology.cables}
        self._seen = interface_totals()
        self._owed: defaultdict[Port, Counter[str]] = defaultdict(Counter)
        self._guard = threading.RLock()

    def add(self, port: Port, counter: str, amount: int = 1) -> None:
        if amount:
            with self._guard:
                self._owed[port][counter] += amount

    def clear(self, port: Port) -> None:
        with self._guard:
            self._owed.pop(port, None)
            self._simulator.set_counters((port, name, 0) for name in mad.COUNTERS)

    def copy(self, subnet: Subnet) -> bool:
        """False if a tool is reading the counters just now."""
        with self._guard, self._tools.turn() as go:
            if go:
                self._count_traffic()
                for source in {mad.within_reach(self._topology, port).node for port in self._owed}:
                    self._settle(source, subnet)
            return go

    def _count_traffic(self) -> None:
        totals = interface_totals()
        for cable, name in self._interfaces.items():
            words_in, packets_in, words_out, packets_out = map(int.__sub__, totals[name], self._seen[name])
            for sender, receiver, words, packets in [
                (cable.b, cable.a, words_in, packets_in),
                (cable.a, cable.b, words_out, packets_out),
            ]:
                for port, way in [(sender, "Xmit"), (receiver, "Rcv")]:
                    self.add(port, f"Port{way}Data", words)
                    self.add(port, f"Port{way}Pkts", packets)
                    self.add(port, f"PortUnicast{way}Pkts", packets)
        self._seen = totals

    def _settle(self, source: str, subnet: Subnet) -> None:
        held = {}
        # What cannot be read now stays owed until the next copy.
        with contextlib.suppress(ConnectionError), self._client.at(source):
            for port in self._owed:
                if mad.within_reach(self._topology, port).node == source and (
                    port.node == source or subnet.ports[port].is_active
                ):
                    own = Port(port.node, 0) if self._topology.is_switch(port.node) else port
                    with contextlib.suppress(ConnectionError):
                        held[port] = self._client.counters(subnet.ports[own].lid, port.number)
        values = []
        for port in held:
            owed = self._owed.pop(port)
            for name, (_, width) in mad.COUNTERS.items():
                if amount := owed[name.partition(".")[2]]:
                    values.append((port, name, min(held[port][name] + amount, 256**width - 1)))
        self._simulator.set_counters(values)
