"""Reads what ``iblinkinfo`` prints, by node or with ``-l``."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ibtestbed.fabric import rates

_HEADING = re.compile(r"Switch: (0x[0-9a-f]+) ?(.*):|CA: ?(.*):")
_NUMBERS = r"(\d+)\s+(\d+)\[[^\]]*\]"
_LINE = re.compile(
    rf'(?:(0x[0-9a-f]+)\s+(?:"(.*?)"\s+)?)?{_NUMBERS} ==\(\s*(?:(\d+)X\s+([\d.]+) Gbps)?[^/]*?(\w+)/\s*([\w ]+?)\)'
    rf'[^=]*==>\s*(?:(?:(0x[0-9a-f]+)\s+)?{_NUMBERS}|\[[^\]]*\]) "(.*)" \(.*\)'
)


class Side(NamedTuple):
    guid: int | None  # The port's. By node, only the near side has one.
    lid: int
    number: int
    description: str


@dataclass(frozen=True)
class LinkLine:
    node: int  # A switch's GUID, or that of an adapter's first port.
    is_switch: bool
    near: Side
    far: Side | None
    state: str
    physical: str
    rate: str


def link_lines(text: str) -> Iterator[LinkLine]:
    lines = [line.strip() for line in text.splitlines()]
    # With -l, a switch is known by its having several lines.
    counts = Counter(line.partition(" ")[0] for line in lines if line.startswith("0x"))
    switch, adapter, heading = None, None, ""
    for line in lines:
        if match := _HEADING.fullmatch(line):
            switch, adapter, heading = int(match[1], 16) if match[1] else None, None, match[2] or match[3] or ""
        elif "==(" in line and (match := _LINE.match(line)) and (match[1] or switch):
            guid, own, lid, number, lanes, signal, state, physical, far_guid, far_lid, far_number, far = match.groups()
            near = Side(int(guid, 16) if guid else switch, int(lid), int(number), (own or heading).strip())
            if own is not None:
                node, is_switch = near.guid, counts[guid] > 1
            elif guid:
                node, is_switch = (adapter := adapter or near.guid), False
            else:
                node, is_switch = switch, True
            beyond = far_lid and Side(int(far_guid or "0", 16) or None, int(far_lid), int(far_number), far.strip())
            rate = rates.of_signal(int(lanes), float(signal)) if lanes and state != "Down" else ""
            yield LinkLine(node or 0, is_switch, near, beyond or None, state, physical, rate)


def is_link_line(line: str) -> bool:
    return bool(_LINE.match(line))
