"""Reads what ``ibqueryerrors`` prints, and ``ibcheckerrors`` before it: only the counters that are over a threshold."""

import re
from dataclasses import dataclass, field

from ibtestbed.fabric.counters import ALL_PORTS, Counts, Place
from ibtestbed.fabric.links import LinkLine, link_lines
from ibtestbed.fabric.terminal import LONGEST_LINE

_NODE = re.compile(r'(Errors|Data Counters) for (0x[0-9a-f]+ )?"(.*)"')
_PORT = re.compile(r"GUID (0x[0-9a-f]{1,16}) port (\d{1,3}|ALL):")
_ITEM = re.compile(r"\[(\w++) == (\d{1,20})( \([^\[\]]*\))?\]")
_WARNING = re.compile(r"#warn: counter (\w+) = (\d{1,20})\s+\(threshold \d+\) lid (\d{1,5}) port (\d{1,3})")
_SUMMARY = re.compile(r"##\s*(\d{1,9}) ports checked, (\d{1,9}) ports have errors")
_LINK = "Link info:"


@dataclass
class ErrorList:
    """One run of the tool."""

    ports: dict[Place, Counts] = field(default_factory=dict)
    switches: set[int] = field(default_factory=set)  # Their GUIDs.
    links: dict[Place, LinkLine] = field(default_factory=dict)  # With -r.
    checked: int | None = None  # Ports, by its summary.
    bad: int = 0
    has_errors: bool = True  # With --counters it reads only the traffic.

    @property
    def missing(self) -> int:
        """How many of the ports that its summary calls bad were not read."""
        return max(0, self.bad - sum(place.number != ALL_PORTS for place in self.ports))


def parse_error_lists(text: str, taken: set[int]) -> list[ErrorList]:
    """The places of the lines that were understood are added to ``taken``."""
    runs, description, is_switch, place = [ErrorList()], "", False, None
    for at, line in enumerate(map(str.strip, text.splitlines())):
        run = runs[-1]
        if match := _NODE.match(line):
            run.has_errors, is_switch, description = match[1] == "Errors", bool(match[2]), match[3]
        elif match := _PORT.match(line):
            place = Place(ALL_PORTS if match[2] == "ALL" else int(match[2]), None, int(match[1], 16), description)
            if place in run.ports:  # The run before has lost its summary.
                runs.append(run := ErrorList(has_errors=run.has_errors))
            run.switches.update([int(match[1], 16)] if is_switch else [])
            if not _add_items(run.ports.setdefault(place, Counts()), line[match.end() :], len(line)):
                continue
        elif place in run.ports and place and _ITEM.match(line):  # A mail program has folded the line.
            if not _add_items(run.ports[place], line, len(line)):
                continue
        elif place and line.startswith(_LINK):
            if not (links := list(link_lines(f'0x1 "" {line.removeprefix(_LINK).strip()}'))):
                continue
            run.links[place] = links[0]
        elif match := _WARNING.match(line):
            run.ports.setdefault(Place(int(match[4]), int(match[3])), Counts()).add(match[1], int(match[2]))
        elif match := _SUMMARY.match(line):
            run.checked, run.bad = int(match[1]), int(match[2])
            runs.append(ErrorList())
            description, is_switch, place = "", False, None
        else:
            continue
        taken.add(at)
    return [run for run in runs if run.ports or run.checked is not None]


def _add_items(counts: Counts, text: str, line_length: int) -> bool:
    """False if something else is there too, or nothing."""
    items = _ITEM.findall(text)
    for name, value, readable in items:
        counts.add(name, int(value), is_wide=bool(readable))  # Only 64-bit counters are also given in round figures.
    return bool(items) and (not _ITEM.sub("", text).strip() or line_length > LONGEST_LINE - 100)
