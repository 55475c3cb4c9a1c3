"""Reads what ``ibstat`` and ``sminfo`` print."""

import contextlib
import re
from dataclasses import dataclass

from ibtestbed.fabric.topology import in_order

_SMINFO = re.compile(r"sm lid (\d+) sm guid (0x[0-9a-f]+), .* SMINFO_(\w+)")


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


def parse_ibstat(text: str) -> list[LocalPort]:
    """With mlx5_2 before mlx5_10. ibstat gives up at an adapter that has vanished; the ports before it are kept."""
    ports = []
    for device, adapter in re.findall(r"(?ms)^\s*CA '(.*?)'\s*$(.*?)(?=^\s*CA '|\Z)", text):
        head, *blocks = re.split(r"(?m)^\s*Port (?=\d+:)", adapter)
        for block in blocks:
            values = dict(re.findall(r"(?m)^\s*([A-Z][\w ]+): (\S+)", head + "\n" + block))
            with contextlib.suppress(KeyError, ValueError):  # It is cut short.
                port = LocalPort(
                    device=device,
                    number=int(block.partition(":")[0]),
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
