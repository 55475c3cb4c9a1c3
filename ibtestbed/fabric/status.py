"""Reads what ``ibstat`` and ``sminfo`` print."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ibtestbed.fabric.topology import in_order

_SMINFO = re.compile(r"sm lid (\d{1,5}) sm guid (0x[0-9a-f]+), .* SMINFO_(\w+)")
_ADAPTER = re.compile(r"CA:? '(.*)'")  # It has the colon where a port was named.
_PORT = re.compile(r"Port (\d{1,3}):")
_VALUE = re.compile(r"([A-Z][\w ]++):\s*+(\S*)")


@dataclass
class Block:
    """The values that a tool prints of one port."""

    device: str
    number: int
    values: dict[str, str] = field(default_factory=dict)
    places: list[int] = field(default_factory=list)  # Of its lines.

    def add(self, place: int, name: str, value: str) -> None:
        self.values[name] = value.strip()
        self.places.append(place)


@dataclass(frozen=True)
class LocalPort:
    device: str
    number: int
    node_guid: int
    guid: int
    state: str
    physical_state: str
    rate_gbps: float
    lid: int
    sm_lid: int
    is_infiniband: bool

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


@dataclass(frozen=True)
class SubnetManager:
    lid: int
    guid: int
    state: str  # MASTER, STANDBY, ...


def ibstat_blocks(lines: Sequence[str]) -> list[Block]:
    """Each has its adapter's GUID too. The lines have no indentation."""
    blocks: list[Block] = []
    device, node_guid, block = "adapter", "", None
    for at, line in enumerate(lines):
        if match := _ADAPTER.fullmatch(line):
            device, node_guid, block = match[1], "", None
        elif match := _PORT.fullmatch(line):
            blocks.append(block := Block(device, int(match[1]), {"Node GUID": node_guid}, [at]))
        elif match := _VALUE.match(line):
            if match[1] == "Node GUID":
                node_guid, block = match[2], None
            elif block and match[1] not in block.values:
                block.add(at, match[1], match[2])
    return blocks


def parse_ibstat(text: str) -> list[LocalPort]:
    """With mlx5_2 before mlx5_10. ibstat gives up at an adapter that has vanished; the ports before it are kept."""
    ports = []
    for block in ibstat_blocks([line.strip() for line in text.splitlines()]):
        values = block.values
        with contextlib.suppress(KeyError, ValueError):  # It is cut short.
            port = LocalPort(
                device=block.device,
                number=block.number,
                node_guid=int(values["Node GUID"], 16),
                guid=int(values["Port GUID"], 16),
                state=values["State"],
                physical_state=values["Physical state"],
                rate_gbps=float(values["Rate"]),
                lid=int(values["Base lid"]),
                sm_lid=int(values["SM lid"]),
                is_infiniband=values.get("Link layer", "IB") in ("InfiniBand", "IB"),  # Old releases say IB.
            )
            ports.append(port)
    return sorted(ports, key=lambda port: in_order(str(port)))


def parse_sminfo(text: str) -> SubnetManager | None:
    match = _SMINFO.search(text)
    return SubnetManager(int(match[1]), int(match[2], 16), match[3]) if match else None
