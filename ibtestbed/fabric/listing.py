"""Reads what ``ibnetdiscover`` prints, in its own form or with ``-p``, and takes in ``iblinkinfo``'s lines."""

import re
from dataclasses import dataclass, field

from ibtestbed.fabric.links import LinkLine, Side, is_link_line, link_lines
from ibtestbed.fabric.rates import SPEED

_MODEL = re.compile(r"devid=(0x[0-9a-f]+)")
_NODE = re.compile(r'(Switch|Ca|Rt)\s*(\d+)\s*"[SHR]-([0-9a-f]{16})"\s*#\s*"(.*)"(?:.* lid (\d+))?')
_END = r"\[(\d+)\](?:\[ext \d+\])?\s*(?:\(([0-9a-f]+)\))?\s*"
_CABLE = re.compile(
    rf'{_END}"([SHR])-([0-9a-f]{{16}})"{_END}#\s*(?:lid (\d+))?[^"]*"(.*)" lid (\d+) ([\d?]+x(?:{SPEED}|\?+))(?!\w)'
)
_PORT = r"(SW|CA|RT)\s+(\d+)\s+(\d+)\s+0x([0-9a-f]{16})"
_PORT_LINE = re.compile(rf"{_PORT} (\S+) (\S+)\s+(?:- {_PORT} \( '(.*)' - '(.*)' \)|'(.*)')")
_BEGUN = re.compile(r'\[\d+\]\s*["(\[]|(Switch|Ca)\s*\d+\s*"|(SW|CA)\s+\d+\s+\d|.*\] ==\(')
_NAMED = re.compile(r'(0x[0-9a-fA-F]{1,16})\s+"(.*?)"\s*(?:#.*)?')

End = tuple[int, int]  # A node's GUID, and a port's number.
ACTIVE, DOWN = ("Active", "LinkUp"), ("Down", "")


@dataclass
class Listed:
    is_switch: bool
    description: str
    port_count: int = 0
    port_guids: dict[int, int] = field(default_factory=dict)
    model: str = ""


@dataclass
class Listing:
    """One subnet or several. With ``-p`` there are no node GUIDs, so each port of an adapter is a node.

    A node whose GUID the text does not give has a negative number instead.
    """

    nodes: dict[int, Listed] = field(default_factory=dict)
    cables: dict[tuple[End, End], str] = field(default_factory=dict)  # With the rate, such as 4xNDR.
    states: dict[End, tuple[str, str]] = field(default_factory=dict)  # Logical and physical, as last listed.
    lids: dict[int, End] = field(default_factory=dict)  # A switch's is its port 0.
    broken: list[str] = field(default_factory=list)  # Lines that begin as a listing's do, and do not end so.
    _cable_at: dict[End, tuple[End, End]] = field(default_factory=dict)

    def read(self, text: str) -> None:
        here, model = None, ""
        for line in map(str.strip, text.splitlines()):
            if match := _MODEL.match(line):
                here, model = None, match[1] if int(match[1], 16) else ""
            elif match := _NODE.match(line):
                here = self._note(match[1], match[3], match[4], match[2], None, match[5])[0]
                self.nodes[here].model = model
                # Of a node that is listed for the second time, a port that is not listed again has gone down.
                ends = ((here, number) for number in range(1, int(match[2][:3]) + 1))
                self.states |= {end: DOWN for end in ends if end in self.states}
            elif here is not None and (match := _CABLE.match(line)):
                number, guid, kind, far, far_number, far_guid, lid, description, far_lid, rate = match.groups()
                own = self.nodes[here]
                near = self._note("S" * own.is_switch, f"{here:x}", own.description, number, guid, lid)
                self.states[near] = ACTIVE
                self.join(near, self._note(kind, far, description, far_number, far_guid, far_lid), rate)
            elif match := _PORT_LINE.match(line):
                self._read_port(*match.groups())
            elif _BEGUN.match(line) and not is_link_line(line) and not line.startswith("Link info:"):
                self.broken.append(line)
        self._read_links(list(link_lines(text)))

    def rename(self, text: str) -> int:
        """By a node-name map, whose names stand for descriptions. Returns how many nodes the map names."""
        matches = (_NAMED.fullmatch(line.strip()) for line in text.splitlines())
        names = {int(match[1], 16): match[2] for match in matches if match}
        for guid, node in self.nodes.items():
            node.description = next(filter(None, map(names.get, [guid, *node.port_guids.values()])), node.description)
        return len(names)

    def join(self, one: End, other: End, rate: str) -> None:
        """A cable takes the place of any that was at either end."""
        for end in (one, other):
            self.cables.pop(self._cable_at.get(end, (end, end)), None)
        cable = self._cable_at[one] = self._cable_at[other] = min(one, other), max(one, other)
        self.cables[cable] = rate

    def flaw(self) -> str:
        """Why the text is not a whole listing, if it is not. A whole one has each cable from both its ends."""
        if self.broken:
            return f"this line is incomplete: {self.broken[0][:80]!r}"
        if halves := [end for cable in self.cables for end in cable if end not in self.states]:
            first = self.nodes[halves[0][0]].description
            return f"a cable to {first[:80]!r} is listed from one end only (of such cables, it has {len(halves):,})"
        if not self.cables and any(node.is_switch for node in self.nodes.values()):
            return "it lists a switch, and no cable"
        return ""

    def _read_port(self, kind: str, lid: str, number: str, guid: str, width: str, speed: str, *rest: str) -> None:
        far_kind, far_lid, far_number, far, own, description, alone = rest
        near = self._note(kind, guid, own if far else alone, number, guid, lid)
        self.states[near] = ACTIVE if far else DOWN
        if far:
            self.join(near, self._note(far_kind, far, description, far_number, far, far_lid), width + speed)

    def _read_links(self, lines: list[LinkLine]) -> None:
        owners = {port: guid for guid, node in self.nodes.items() for port in node.port_guids.values()}
        ends: dict[Side, End] = {}
        for line in lines:
            near = line.near
            node = line.node if line.is_switch else owners.get(near.guid or 0, owners.get(line.node, line.node))
            end = self._note(
                "S" * line.is_switch, f"{node:x}", near.description, str(near.number), f"{near.guid:x}", str(near.lid)
            )
            ends[near] = ends[near._replace(guid=None)] = end
            self.states[end] = line.state, line.physical
        for line in lines:
            if far := line.far:
                if far not in ends:
                    guid = f"{far.guid or -far.lid:x}"
                    ends[far] = self._note("", guid, far.description, str(far.number), None, str(far.lid))
                self.join(ends[line.near], ends[far], line.rate)

    def _note(self, kind: str, guid: str, description: str, number: str, port_guid: str | None, lid: str | None) -> End:
        end = int(guid, 16), min(int(number[:4]), 255)
        node = self.nodes.setdefault(end[0], Listed(kind.startswith("S"), description.strip()))
        node.port_count = max(node.port_count, end[1])
        if port_guid and not node.is_switch:
            node.port_guids[end[1]] = int(port_guid, 16)
        if lid:
            self.lids[int(lid)] = (end[0], 0) if node.is_switch else end
        return end
