"""``partitions add|remove NAME FILE pkey=P guid=G everyone=G,G,... -- SWEEP...``: takes ports out of a partition.

OpenSM has no way to say "all but", so the partition's rules are commented out and written again without the ports.
The undo touches only those lines, so an edit that an administrator made meanwhile stays.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ..folder import Folder, flush
from ..steps import must
from .layers import Layers, split_command

_HIDDEN, _OURS = "# Set aside by an ibtestbed fault: ", " # Written by an ibtestbed fault.\n"
_RULE = re.compile(r"([^#=:]*=\s*(\w+)[^:]*):([^;#]*);")


def _rewritten(line: str, layers: Layers) -> Iterator[str]:
    rule = _RULE.match(line)
    own = [each for each in layers.settings.values() if rule and int(each["pkey"], 0) == int(rule[2], 0) & 0x7FFF]
    if not (rule and own):
        yield line
        return
    yield _HIDDEN + line
    yield f"{rule[1]}: ;{_OURS}"
    revoked = {int(each["guid"], 0) for each in own}
    for member in re.findall(r"[^,\s]+", rule[3]):
        who, equals, membership = member.partition("=")
        for port in own[0]["everyone"].split(",") if who in ("ALL", "ALL_CAS") else [who]:
            if not (port[0].isdigit() and int(port, 0) in revoked):
                yield f"{rule[1]}: {port}{equals}{membership} ;{_OURS}"


def main(folder: Folder, verb: str, name: str, path: str, *words: str) -> None:
    settings, sweep = split_command(words)
    file = Path(path)
    with Layers(folder, f"partitions {path}").turn() as layers:
        layers.change(verb, name, settings)
        lines = [line.removeprefix(_HIDDEN) for line in file.read_text().splitlines(True) if not line.endswith(_OURS)]
        draft = file.with_name(f".{file.name}")
        draft.write_text("".join(each for line in lines for each in _rewritten(line, layers)))
        draft.chmod(file.stat().st_mode)
        flush(draft)
        draft.replace(file)
        flush(file.parent)
    must(sweep)
