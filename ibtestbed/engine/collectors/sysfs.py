"""Reads each host's own ports from its sysfs. It needs no root, and sees no switch."""

from collections.abc import Sequence

from ibtestbed.engine.clock import now
from ibtestbed.engine.collectors.probe import Probe
from ibtestbed.errors import LabError
from ibtestbed.fabric.sweep import UNKNOWN, Reading, Sweep
from ibtestbed.fabric.sysfs import parse_ports
from ibtestbed.fabric.ticks import Ticks
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.cluster.survey import side_by_side


class SysfsCollector:
    def __init__(self, probes: Sequence[Probe], topology: Topology) -> None:
        self._probes = probes
        self._topology = topology
        self._ticks = Ticks(topology)

    def sweep(self) -> Sweep:
        readings = {port: reading for own in side_by_side(self._read, self._probes) for port, reading in own.items()}
        if all(reading.state == UNKNOWN for reading in readings.values()):
            raise LabError("no host shows an InfiniBand port under /sys/class/infiniband")
        self._ticks.stamp(readings)
        return Sweep(now(), readings)

    def _read(self, probe: Probe) -> dict[Port, Reading]:
        try:
            found = parse_ports(probe.sysfs(), now())
        except LabError:
            found = {}
        devices = {
            port: str(self._topology.by_name[port.node].device) for port in self._topology.rails(probe.host.name)
        }
        return {port: found.get((device, port.number)) or Reading(now(), UNKNOWN) for port, device in devices.items()}
