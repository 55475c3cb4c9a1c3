"""The length of a tick of PortXmitWait, which depends on the chip and on the link's rate.

The switches' figures are from NVIDIA's ibdiagnet manual, "Congestion Assessment on InfiniBand Links".
An adapter is taken to count as the switches of its generation do.
"""

from collections.abc import Mapping

from ibtestbed.fabric import rates
from ibtestbed.fabric.sweep import Reading
from ibtestbed.fabric.topology import Port, Topology

WAIT = "port_xmit_wait"
_PORT_BYTES, _LANE_BYTES = 8, 32
# By device ID: SwitchX, Switch-IB and Switch-IB 2; then Connect-IB and ConnectX-3 to 5.
_BY_LANE = {0xC738, 0xCB20, 0xCF08, 0x1003, 0x1007, 0x1011, 0x1013, 0x1017, 0x1019}
# Quantum, Quantum-2 and Quantum-3; then ConnectX-6 to 8.
_BY_PORT = {0xD2F0, 0xD2F2, 0xD2F4, 0x101B, 0x1021, 0x1023}
_HDR_LANE_GBPS = 50


class Ticks:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._models = {node.name: int(node.model or "0", 16) for node in topology.nodes}
        self._has_hdr = {
            end.node
            for cable in topology.cables
            if rates.lane_gbps(topology.rate(cable)) >= _HDR_LANE_GBPS
            for end in cable
        }

    def size_bytes(self, port: Port, rate: str = "") -> int:
        """What the port could have sent in a tick. Where nothing is known, the least that any chip counts."""
        cable = self._topology.cable_at.get(port)
        rate = rate or (self._topology.rate(cable) if cable else "")
        model = self._models.get(port.node)
        is_recent = port.node in self._has_hdr or rates.lane_gbps(rate) >= _HDR_LANE_GBPS
        if not rates.gigabits(rate) or model in _BY_PORT or (is_recent and model not in _BY_LANE):
            return _PORT_BYTES
        return _LANE_BYTES * rates.width(rate)

    def length_s(self, port: Port, rate: str) -> float | None:
        """At the link's own rate, and so before a twin's slowdown. None if the rate is not known."""
        gbps = rates.data_gbps(rate)
        return 8 * self.size_bytes(port, rate) / (gbps * 1e9) if gbps else None

    def stamp(self, readings: Mapping[Port, Reading]) -> None:
        """Gives each reading of PortXmitWait its tick."""
        for port, reading in readings.items():
            if WAIT in reading.counters:
                reading.tick_s = self.length_s(port, reading.rate)
