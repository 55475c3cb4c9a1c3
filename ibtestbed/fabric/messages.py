"""Reads the answers of ``sminfo``, and what the tools say when a question of theirs fails."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ibtestbed.fabric.status import SubnetManager, parse_sminfo

_NO_MANAGER = re.compile(r"No SM/SA found on port|can't resolve sm port")
_NO_ANSWER = re.compile(r"sminfo: iberror: (?:\[pid \d+\] \w+: )?failed:? ?(?:query)?")
_NOT_ASKED = re.compile(r"sminfo: iberror: ")
_FAILED_LID = re.compile(r"_do_madrpc failed; dport \(Lid (\d{1,5})\)")
_VANISHED = re.compile(r"stat of IB device '([^']*)' failed")
# The attributes are NodeDescription, NodeInfo, SwitchInfo and PortInfo, which every node must give.
_SILENT = re.compile(r"umad \(DR path slid \d+; dlid \d+; ([\d,]+) Attr 0x1[0125]:\d+\) bad status 110")
_FAILURE = re.compile(
    r"\b(?:ibwarn|ibpanic|iberror): |\) bad status |\d PMA query failures|\.c:\d+; "
    r"|exited with exit code|ssh: connect to host|command not found|\| UNREACHABLE!"
)


class Answer(NamedTuple):
    """To a question for the subnet manager."""

    host: str  # That asked, if the text names it.
    manager: SubnetManager | None
    lid: int | None = None  # That was asked in vain, if the text says.


@dataclass
class Messages:
    answers: list[Answer] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)  # Adapters, by device.
    silent: list[str] = field(default_factory=list)  # Nodes, by directed route.
    failures: dict[int, str] = field(default_factory=dict)  # All others, by the place of the line.


def parse_messages(text: str, host: str, taken: set[int]) -> Messages:
    """The places of the lines that were understood are added to ``taken``."""
    found, lines = Messages(), text.splitlines()
    for at, line in enumerate(lines):
        if manager := parse_sminfo(line):
            found.answers.append(Answer(host, manager))
        elif _NO_MANAGER.search(line):
            found.answers.append(Answer(host, None))
        elif _NO_ANSWER.fullmatch(line):
            asked = _FAILED_LID.search(found.failures.get(at - 1, ""))
            found.answers.append(Answer(host, None, int(asked[1]) if asked else None))
        elif _NOT_ASKED.search(line):
            found.failures[at] = f"sminfo asked no subnet manager anything: {line}"
        elif match := _VANISHED.search(line):
            found.vanished.append(match[1])
        elif match := _SILENT.search(line):
            found.silent.append(match[1])
        elif _FAILURE.search(line):
            found.failures[at] = line
        else:
            continue
        taken.add(at)
    return found
