"""Three ways to sweep a fabric: by management datagrams, with ``perfquery``, and from the hosts' sysfs."""

from collections.abc import Collection
from typing import Protocol

from ibtestbed.fabric.sweep import Sweep
from ibtestbed.fabric.topology import Port


class Collector(Protocol):
    def sweep(self) -> Sweep:
        """Raises LabError if the host that it looks from cannot be reached."""


class FabricCollector(Collector, Protocol):
    def lid(self, port: Port) -> int:
        """As last read; 0 if it is not known."""

    def tables(self, lids: Collection[int]) -> dict[str, dict[int, int]]:
        """For each switch that can be reached, the port that leads to each of these LIDs."""
