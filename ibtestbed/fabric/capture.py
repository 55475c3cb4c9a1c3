"""Reads saved output of the InfiniBand tools, file by file, and keeps account of what it could not read."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ibtestbed.fabric.counters import Counts, Place, parse_perfquery
from ibtestbed.fabric.error_lists import ErrorList, parse_error_lists
from ibtestbed.fabric.listing import Listing
from ibtestbed.fabric.messages import Answer, parse_messages
from ibtestbed.fabric.sysfs import OwnPort, parse_hosts
from ibtestbed.fabric.tables import parse_tables
from ibtestbed.fabric.terminal import Stream, streams

# Wherever one of these stands in a line, the line is a known tool's, and has something to judge.
_COUNTED = re.compile(r"\[\w++ ==|== \d++[ \]]|GUID \S++ port \w++:|#warn: |ports have errors")
_NOT_UP = re.compile(r"\b(?:Down|Init|Initializing|Initialize|Armed|Polling|Disabled)\b", re.IGNORECASE)
_TELLING = re.compile(
    rf'{_COUNTED.pattern}|\] ==\(|\)==>|"[SHR]-[0-9a-fx]{{16}}"|\b(?:SW|CA) ++\d++ ++\d++ 0x'
    r"|\bPort \d++:$|\b(?:State|Physical state|phys state):\s|Infiniband device '|/ports/\d++/(?:state|counters/)"
    r"| counters: (?:Lid|DR) |\w:\.{2}|sminfo: |SMINFO_|ports checked"
)


class Origin(NamedTuple):
    file: str
    host: str  # Empty if the text does not name it.


class Line(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}: {self.text[:160]}".removeprefix(", ")


@dataclass
class Capture:
    """Each list is in the order of reading."""

    listing: Listing = field(default_factory=Listing)
    names: dict[int, str] = field(default_factory=dict)  # A node-name map's, by GUID.
    counters: list[tuple[Origin, Place, str, Counts]] = field(default_factory=list)  # perfquery's, with the set's name.
    error_lists: list[tuple[Origin, ErrorList]] = field(default_factory=list)
    hosts: list[tuple[Origin, list[OwnPort]]] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    vanished: list[tuple[Origin, str]] = field(default_factory=list)  # Adapters.
    silent: list[str] = field(default_factory=list)  # Nodes, by directed route.
    failures: list[Line] = field(default_factory=list)  # What the tools say that they could not do.
    unread: list[Line] = field(default_factory=list)  # Lines of a known tool that were not understood.
    tables: int = 0
    _flaws: list[str] = field(default_factory=list)

    def read(self, raw: str, file: str = "") -> bool:
        """False if it is no tool's output."""
        understood = [self._read_stream(stream, file) for stream in streams(raw)]
        return any(understood)

    def rename(self, names: dict[int, str]) -> None:
        self.names = names
        self.listing.rename(names)

    @property
    def contents(self) -> str:
        found = {
            "listed nodes": len(self.listing.nodes),
            "sets of counters": len(self.counters) + sum(len(run.ports) for _, run in self.error_lists),
            "summaries of errors": sum(run.checked is not None for _, run in self.error_lists),
            "ports of a host": sum(len(ports) for _, ports in self.hosts),
            "answers of sminfo": sum(answer.manager is not None for answer in self.answers),
            "forwarding tables": self.tables,
        }
        return "; ".join(f"{what}: {count:,}" for what, count in found.items() if count) or "messages of failure"

    def flaw(self) -> str:
        """Why the text is cut short, if it is."""
        return self.listing.flaw() or next(iter(self._flaws), "")

    def hidden_errors(self) -> str:
        """Why there are faults that a tool has shown and that were not read, if there are."""
        if missing := sum(run.missing for _, run in self.error_lists):
            return f"a summary counts ports with errors, and the lines of {missing:,} of them were not read"
        if lines := [line for line in self.unread if _COUNTED.search(line.text)]:
            return f"a line of error counters was not understood ({lines[0]})"
        if lines := [line for line in self.unread if _NOT_UP.search(line.text)]:
            return f"a line about a port that is not up was not understood ({lines[0]})"
        return ""

    def _read_stream(self, stream: Stream, file: str) -> bool:
        text, origin = "\n".join(stream.lines), Origin(file, stream.host)
        taken: set[int] = set()
        self.listing.read(text, taken)
        blocks, runs = parse_perfquery(text, taken), parse_error_lists(text, taken)
        hosts, tables = parse_hosts(text, taken), parse_tables(text)
        messages = parse_messages(text, stream.host, taken)
        self.counters += [(origin, *block) for block in blocks]
        self.error_lists += [(origin, run) for run in runs]
        self.hosts += [(origin, ports) for ports in hosts]
        self.answers += messages.answers
        self.vanished += [(origin, device) for device in messages.vanished]
        self.silent += messages.silent
        self.tables += len(tables)
        self.failures += [Line(file, stream.numbers[at], said) for at, said in messages.failures.items()]
        left = (at for at, line in enumerate(stream.lines) if at not in taken and _TELLING.search(line))
        self.unread += [Line(file, stream.numbers[at], stream.lines[at]) for at in left]
        if any(run.checked is None for run in runs):
            self._flaws.append("the output of ibqueryerrors lacks its summary")
        if any(kind in ("Port", "Port extended") and "port_rcv_pkts" not in own.values for _, kind, own in blocks):
            self._flaws.append("a port's counters end too soon")
        if not all(port.is_whole for ports in hosts for port in ports):
            self._flaws.append("a port of ibstat's lacks its last lines")
        return bool(taken or tables)
