"""Sweeps a fabric with ``iblinkinfo``, ``perfquery`` and ``sminfo``, which a sudoers rule can allow."""

import itertools
from collections.abc import Collection

from ibtestbed.engine.clock import now
from ibtestbed.engine.reader import Reader
from ibtestbed.fabric.counters import Counts
from ibtestbed.fabric.links import LinkLine
from ibtestbed.fabric.sweep import Reading, Sweep, unread
from ibtestbed.fabric.ticks import Ticks
from ibtestbed.fabric.topology import Port


class PerfqueryCollector:
    """A process costs 10 ms. So with ``turns``, a sweep reads the switches' traffic, and a share of the rest."""

    def __init__(self, reader: Reader) -> None:
        self.turns = 1
        self._reader = reader
        topology = reader.topology
        self._ticks = Ticks(topology)
        # One port stands for its switch.
        self._nodes = list({(p.node, 0 if topology.is_switch(p.node) else p.number): p for p in reader.ports}.values())
        self._sweeps = itertools.count()
        self._links: dict[Port, LinkLine] = {}
        self._has_wide: set[Port] = set()

    def sweep(self) -> Sweep:
        reader, topology, turn = self._reader, self._reader.topology, next(self._sweeps) % self.turns
        self._links = reader.links()
        readings = {port: Reading(now(), link.state, link.physical, link.rate) for port, link in self._links.items()}
        for place, first in enumerate(self._nodes):
            is_due, is_switch = place % self.turns == turn, topology.is_switch(first.node)
            if not self.lid(first) or not (is_due or is_switch or not topology.switches):
                continue
            t, wide = reader.counters(first, self.lid(first), extended=True)
            narrow = reader.counters(first, self.lid(first), extended=False)[1] if is_due else {}
            self._has_wide |= {first} if wide else set()
            # 32-bit data counters among 64-bit ones would read as a reset.
            for number in wide if first in self._has_wide else narrow:
                if reading := readings.get(Port(first.node, number)):
                    counts = wide.get(number, Counts()).over(narrow.get(number, Counts()))
                    reading.t, reading.counters, reading.saturated = t, counts.values, counts.saturated
        self._ticks.stamp(readings)
        masters = reader.masters() if not turn else {}
        return Sweep(now(), readings | unread(topology, reader.ports, readings, now()), masters)

    def lid(self, port: Port) -> int:
        return self._links[port].near.lid if port in self._links else 0

    def tables(self, lids: Collection[int]) -> dict[str, dict[int, int]]:
        tables = self._reader.tables().items()
        return {switch: {lid: port for lid, port in table.items() if lid in lids} for switch, table in tables}
