"""Reads the state of the subnet from the output of ibsim's ``Dump``."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ibtestbed.fabric import rates
from ibtestbed.fabric.topology import Port

_NODE = re.compile(r'\w+ \d+ "(.*)"\tnodeguid')
_PORT = re.compile(r'\w+\t\[(\d+)\]\t("?).*?(?:lid (\d+) lmc \d+ smlid (\d+))? +(\d+)x +([\d.]+)G (\w+)/(\w+)$')
_ENTRY = re.compile(r"\[(\d+)\]([0-9A-Fa-f]+)")
_NO_ROUTE = 0xFF


@dataclass(frozen=True)
class PortState:
    linked: bool
    logical: str
    physical: str
    lid: int
    sm_lid: int
    rate_gbps: float
    rate: str  # As the tools show it, such as 4xHDR.

    @property
    def is_active(self) -> bool:
        return (self.logical, self.physical) == ("Active", "LinkUp")


@dataclass(frozen=True)
class Subnet:
    ports: dict[Port, PortState] = field(default_factory=dict)
    tables: dict[str, dict[int, int]] = field(default_factory=dict)  # switch -> LID -> port


class Dumps:
    """Reads again only the nodes that have changed."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names  # By ibsim's.
        self._nodes: dict[bytes, Subnet] = {}

    def parse(self, dump: bytes) -> Subnet:
        self._nodes = {block: self._nodes.get(block) or self._node(block.decode()) for block in dump.split(b"\n\n")}
        whole = Subnet()
        for node in self._nodes.values():
            whole.ports.update(node.ports)
            whole.tables.update(node.tables)
        return whole

    def _node(self, text: str) -> Subnet:
        subnet, node = Subnet(), ""
        for line in text.splitlines():
            if line.startswith("#\tForwarding table"):
                entries = ((int(lid), int(port, 16)) for lid, port in _ENTRY.findall(line))
                subnet.tables.setdefault(node, {}).update(entry for entry in entries if entry[1] != _NO_ROUTE)
            elif match := _NODE.match(line):
                node = self._names[match[1]]
            elif match := _PORT.match(line):
                number, quote, lid, sm_lid, width, lane_gbps, logical, physical = match.groups()
                lanes, gbps = int(width), float(lane_gbps)
                lids = int(lid or 0), int(sm_lid or 0)
                state = PortState(bool(quote), logical, physical, *lids, lanes * gbps, rates.of_lane(lanes, gbps))
                subnet.ports[Port(node, int(number))] = state
        return subnet
