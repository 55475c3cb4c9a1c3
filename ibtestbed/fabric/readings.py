"""Reads what ``iblinkinfo -l``, ``dump_fts -n``, ``ibroute -n`` and ``perfquery`` print."""

import re
from dataclasses import dataclass

_LINK = re.compile(
    r'^(0x[0-9a-f]+) ".*?" +(\d+) +(\d+)\[[^\]]*\] ==\( *(?:(\d+)X +([\d.]+) Gbps)?[^)]*?(\w+)/ *(\w+)\)'
    r"(?:==> +(0x[0-9a-f]+) +(\d+) +(\d+)\[)?",
    re.MULTILINE,
)
_TABLE = re.compile(r"Unicast lids .*? guid (0x[0-9a-f]+) ")
_TABLE_ENTRY = re.compile(r"(0x[0-9a-f]{4}) (\d{3})\b")
_COUNTER_HEADER = re.compile(r"# Port (?:extended )?counters: Lid \d+ port (\d+)")
_COUNTER = re.compile(r"(\w+):\.+(\d+)\s*$")
_WORD_BREAK = re.compile(r"(?<=[a-z\d])(?=[A-Z][a-z])")
# FDR and later lanes are sold by their data rate, which is less than the signalling rate that the tools print.
_LANE_GBPS = {14.0625: 14.0, 25.78125: 25.0, 53.125: 50.0, 106.25: 100.0}

DATA_COUNTERS = frozenset({"port_xmit_data", "port_rcv_data", "port_xmit_pkts", "port_rcv_pkts"})


@dataclass(frozen=True)
class Link:
    lid: int
    state: str
    physical_state: str
    rate_gbps: float


def parse_links(text: str) -> dict[tuple[int, int], Link]:
    """By port GUID and port number. A far end that has no line of its own is taken to be in the near end's state."""
    links = {}
    for guid, lid, port, width, speed, state, physical, far_guid, far_lid, far_port in _LINK.findall(text):
        rate = int(width) * _LANE_GBPS.get(float(speed), float(speed)) if width else 0.0
        links[int(guid, 16), int(port)] = Link(int(lid), state, physical, rate)
        if far_guid:
            links.setdefault((int(far_guid, 16), int(far_port)), Link(int(far_lid), state, physical, rate))
    return links


def parse_tables(text: str) -> dict[int, dict[int, int]]:
    """For each switch's GUID, the port that leads to each LID."""
    tables: dict[int, dict[int, int]] = {}
    table: dict[int, int] = {}
    for line in text.splitlines():
        if match := _TABLE.match(line):
            table = tables.setdefault(int(match[1], 16), {})
        elif match := _TABLE_ENTRY.match(line):
            table[int(match[1], 16)] = int(match[2])
    return tables


def parse_counters(text: str) -> dict[int, dict[str, int]]:
    """For each port number, its counters in snake case. Data counters, which count 4-byte words, become bytes."""
    ports: dict[int, dict[str, int]] = {}
    counters: dict[str, int] = {}
    for line in text.splitlines():
        if match := _COUNTER_HEADER.match(line):
            counters = ports.setdefault(int(match[1]), {})
        elif (match := _COUNTER.match(line)) and "Select" not in match[1]:
            name = _WORD_BREAK.sub("_", match[1]).lower()
            counters[name] = int(match[2]) * (4 if name.endswith("_data") else 1)
    return ports


def increase(before: int, after: int) -> int:
    """Counters never wrap, so one that fell was reset, and has counted ``after`` since."""
    return after - before if after >= before else after
