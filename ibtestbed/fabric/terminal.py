"""Takes the tools' own lines out of what a terminal, a mail or a parallel shell has put around them."""

import re
from dataclasses import dataclass, field

LONGEST_LINE = 1000  # No tool's is longer, but for the traffic counters that end one of ibqueryerrors'.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]|\ufeff")
_QUOTES = re.compile(r"[>|\s]*")
_TIME = re.compile(r"\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d+ )?\d\d:\d\d:\d\d\S*+\s+")
# As pdsh, clush, `srun -l`, `mpirun --tag-output` and grep write it; or syslog, with the program after the host.
_LABEL = re.compile(r"([^\s:]++)(?: [\w.-]++\[\d+\])?:[>\s]*+")
# `State:` looks like a label too. So a label is a host's only if, somewhere, a line like these follows it.
_TOOLS_LINE = re.compile(
    r"CA:? '|Port \d+:|(Physical state|State): |Infiniband device '|(phys )?state:\s|[^\s:]*/ports/\d+/"
    r"|(Errors|Data Counters) for |GUID 0x|## Summary|#warn: |# [\w ]+ counters: "
    r"|sminfo: |ibwarn: |ibpanic: |\w+: iberror: |Unicast lids "
    r'|Switch:? 0x|(Switch|Ca)\s*\d+\s*"|(SW|CA) +\d+ +\d+ 0x|(0x|\d+ +\d+\[).*\] ==\('
)
_RULE = re.compile(r"-{5,}")  # dshbak and `clush -b` put the hosts' names between two.
_HEADING = re.compile(r"(\S+) \| (?:CHANGED|SUCCESS|FAILED) \| rc=\d+ >>|={2,}>? (\S+) <?={2,}")  # Ansible's, tail's.
_PROMPT = re.compile(r"\[?[\w.-]++@([\w.-]++)[^$#]*+[$#] (.*)")
_LOCAL_COMMAND = re.compile(r"(sudo )?(ibstat|ibstatus|grep -r)\b")


@dataclass
class Stream:
    """What one host printed, with no empty line and no indentation."""

    host: str  # Empty if the text does not name it.
    numbers: list[int] = field(default_factory=list)  # Of each line, in the file.
    lines: list[str] = field(default_factory=list)


def streams(raw: str) -> list[Stream]:
    """In the order in which they begin. A parallel shell mixes its hosts' lines, and here they are apart again."""
    numbered = [(number, line) for number, each in enumerate(raw.splitlines(), 1) if (line := _bare(each))]
    lines = [line for _, line in numbered]
    hosts = {label[1] for line in lines if (label := _LABEL.match(line)) and _TOOLS_LINE.match(line, label.end())}
    found: dict[tuple[int, str], Stream] = {}
    section, section_host = 0, ""
    for at, (number, line) in enumerate(numbered):
        if (named := _section_host(lines, at)) is not None:
            section, section_host = at, named
        host = section_host
        if (label := _LABEL.match(line)) and label[1] in hosts:
            host, line = label[1], line[label.end() :]
        if line:
            stream = found.setdefault((section, host), Stream(host))
            stream.numbers.append(number)
            stream.lines.append(line)
    return list(found.values())


def _bare(line: str) -> str:
    line = _COLOUR.sub("", line[:LONGEST_LINE]).replace("\xa0", " ")
    for margin in (_QUOTES, _TIME, _QUOTES):
        if match := margin.match(line):
            line = line[match.end() :]
    return line.rstrip()


def _section_host(lines: list[str], at: int) -> str | None:
    """None unless this line begins another command's output, or another host's."""
    line = lines[at]
    if heading := _HEADING.fullmatch(line):
        return heading[1] or heading[2]
    if prompt := _PROMPT.match(line):
        return prompt[1] if _LOCAL_COMMAND.match(prompt[2]) else ""
    is_between_rules = 0 < at < len(lines) - 1 and _RULE.fullmatch(lines[at - 1]) and _RULE.fullmatch(lines[at + 1])
    if is_between_rules and (names := re.fullmatch(r"([\w.,\[\]-]+)(?: \(\d+\))?", line)):
        return names[1]
    return None
