"""Reads what ``dump_fts`` and ``ibroute`` print."""

import re

_TABLE = re.compile(r"Unicast lids .*? guid (0x[0-9a-f]+) ")
_ENTRY = re.compile(r"(0x[0-9a-f]{4}) (\d{3})\b")


def parse_tables(text: str) -> dict[int, dict[int, int]]:
    """For each switch's GUID, the port that leads to each LID."""
    tables: dict[int, dict[int, int]] = {}
    table: dict[int, int] = {}
    for line in text.splitlines():
        if match := _TABLE.match(line):
            table = tables.setdefault(int(match[1], 16), {})
        elif match := _ENTRY.match(line):
            table[int(match[1], 16)] = int(match[2])
    return tables
