"""Reads what ``iblinkinfo`` prints, by node or with ``-l``."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ibtestbed.fabric import rates

_HEADING = re.compile(r"Switch:? (0x[0-9a-f]{1,16}) ?(.*):|(?:CA|Router): ?(.*):")  # Old releases have no first colon.
_NUMBERS = r"(\d{1,5})\s++(\d{1,3})\[[^\]]*+\]"
_LINE = re.compile(
    rf'(?:(0x[0-9a-f]{{1,16}})\s++(?:"(.*?)"\s++)?)?{_NUMBERS} ==\(([^/]*+)/\s*+([\w ]++)\)'
    rf'[^=]*+==>\s*+(?:(?:(?:(0x[0-9a-f]{{1,16}})\s++)?{_NUMBERS}|\[[^\]]*+\]) "(.*)" \((.*)\)|"Port not available")'
)
_RATE = re.compile(r"\s*+(\d{1,2})X\s++(\d++(?:\.\d++)?) Gbps( \(FDR10\))?")
_COULD_BE = re.compile(r"Could be (?:([24])X|(\d++(?:\.\d++)?) Gbps|(FDR10))")
_ADAPTER = re.compile(r"mlx\d|HCA|ConnectX|Connect-IB|BlueField|\b(ib[ps]\d|qib|mthca)")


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
    could_be: str  # A better rate that both ends support, if there is one.
    place: int  # Of the line, in the text.


def link_lines(text: str) -> Iterator[LinkLine]:
    lines = [line.strip() for line in text.splitlines()]
    matches = {at: match for at, line in enumerate(lines) if "==(" in line and (match := _LINE.match(line))}
    numbers: defaultdict[str, set[str]] = defaultdict(set)
    for match in matches.values():
        numbers[match[1]].add(match[4])
    switch, adapter, heading = None, None, ""
    for at, line in enumerate(lines):
        if title := _HEADING.fullmatch(line):
            switch, adapter, heading = int(title[1], 16) if title[1] else None, None, title[2] or title[3] or ""
        elif at in matches and (matches[at][1] or switch):
            guid, own, lid, number, link, physical, far_guid, far_lid, far_number, far, remark = matches[at].groups()
            near = Side(int(guid, 16) if guid else switch, int(lid), int(number), (own or heading).strip())
            state = link.rpartition(" ")[2]
            if own is not None:
                node, is_switch = near.guid, len(numbers[guid]) > 1 or _is_switch(near, state)
            elif guid:
                node, is_switch = (adapter := adapter or near.guid), False
            else:
                node, is_switch = switch, True
            beyond = far_lid and Side(int(far_guid or "0", 16) or None, int(far_lid), int(far_number), far.strip())
            rate = _rate(link) if state != "Down" else ""
            could_be = _could_be(rate, remark or "")
            yield LinkLine(node or 0, is_switch, near, beyond or None, state, physical, rate, could_be, at)


def _is_switch(side: Side, state: str) -> bool:
    """With -l, nothing says what a node is, and it may have only one line.

    An adapter has two ports at most, and one that is down is listed only by its own host.
    """
    if _ADAPTER.search(side.description):
        return False
    has_lid = 0 < side.lid < 0xFFFF
    return side.number > 2 or side.description.startswith("MF0;") or (state == "Down" and has_lid)


def _rate(link: str) -> str:
    if not (match := _RATE.match(link)):
        return ""
    return f"{match[1]}xFDR10" if match[3] else rates.of_signal(int(match[1]), float(match[2]))


def _could_be(rate: str, remark: str) -> str:
    """`Could be 8X` and `12X` are left out: such ports are cabled as 4X by design, and ibsim says it of every link."""
    lanes, signal_gbps = rates.width(rate), rates.signal_gbps(rate)
    for width, speed, fdr10 in _COULD_BE.findall(remark):
        lanes = max(lanes, int(width or 0))
        signal_gbps = max(signal_gbps, rates.signal_gbps("4xFDR10") if fdr10 else float(speed or 0))
    best = rates.of_signal(lanes, signal_gbps)
    return best if rate and best != rate else ""
