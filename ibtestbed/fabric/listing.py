"""Reads what ``ibnetdiscover`` prints, in its own form or with ``-p``."""

import re
from dataclasses import dataclass, field

_NODE = re.compile(r'(Switch|Ca|Rt)\s*(\d+)\s*"[SHR]-([0-9a-f]{16})"\s*#\s*"(.*)"')
_END = r"\[(\d+)\](?:\[ext \d+\])?\s*(?:\(([0-9a-f]+)\))?\s*"
_CABLE = re.compile(rf'{_END}"([SHR])-([0-9a-f]{{16}})"{_END}#[^"]*"(.*)" lid \d+ (\d+x\S+)')
_PORT = r"(SW|CA|RT)\s+\d+\s+(\d+)\s+0x([0-9a-f]{16})"
_PORT_LINE = re.compile(rf"{_PORT} (\S+) (\S+)\s+(?:- {_PORT} \( '(.*)' - '(.*)' \)|'(.*)')")
_LANE_GBPS = {"SDR": 2.5, "DDR": 5, "QDR": 10, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}

End = tuple[int, int]  # A node's GUID, and a port's number.


@dataclass
class Listed:
    is_switch: bool
    description: str
    port_count: int = 0
    port_guids: dict[int, int] = field(default_factory=dict)


@dataclass
class Listing:
    """One subnet or several. With ``-p`` there are no node GUIDs, so each port of an adapter is a node."""

    nodes: dict[int, Listed] = field(default_factory=dict)
    cables: dict[tuple[End, End], str] = field(default_factory=dict)  # With the rate, such as 4xNDR.

    def read(self, text: str) -> None:
        here = None
        for line in map(str.strip, text.splitlines()):
            if match := _NODE.match(line):
                here = self._note(match[1], match[3], match[4], match[2])[0]
            elif here is not None and (match := _CABLE.match(line)):
                number, guid, kind, far, far_number, far_guid, description, rate = match.groups()
                if guid:
                    self.nodes[here].port_guids[int(number)] = int(guid, 16)
                self._join((here, int(number)), self._note(kind, far, description, far_number, far_guid), rate)
            elif match := _PORT_LINE.match(line):
                kind, number, guid, width, speed, far_kind, far_number, far, own, description, alone = match.groups()
                near = self._note(kind, guid, own if far else alone, number, guid)
                if far:
                    self._join(near, self._note(far_kind, far, description, far_number, far), width + speed)

    def _note(self, kind: str, guid: str, description: str, number: str, port_guid: str | None = None) -> End:
        node = self.nodes.setdefault(int(guid, 16), Listed(kind.startswith("S"), description.strip()))
        node.port_count = max(node.port_count, int(number))
        if port_guid and not node.is_switch:
            node.port_guids[int(number)] = int(port_guid, 16)
        return int(guid, 16), int(number)

    def _join(self, one: End, other: End, rate: str) -> None:
        self.cables[min(one, other), max(one, other)] = rate


def gigabits(rate: str) -> float:
    """Of a rate such as 4xNDR. Zero if it is not known."""
    width, _, speed = rate.partition("x")
    return int(width) * float(_LANE_GBPS.get(speed, 0)) if width.isdigit() else 0.0
