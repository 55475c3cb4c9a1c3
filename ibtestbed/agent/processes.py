"""A rank is a process and all that it has started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path


def status(pid: int) -> tuple[str, int, str]:
    """Its state's letter, its parent, and when it started."""
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return (fields[0], int(fields[1]), fields[19]) if fields else ("X", 0, "")


def is_alive(pid: int) -> bool:
    return status(pid)[0] not in "XZ"


def family(pid: int) -> list[int]:
    """Parents before children. torchrun's workers have sessions of their own, so no process group holds them all."""
    parents = {int(name): status(int(name))[1] for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208
    members = [pid]
    for member in members:
        members += [child for child, parent in parents.items() if parent == member]
    return members


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def describe(pid: int) -> str:
    return f"Process {pid}: {' '.join(_read(pid, 'cmdline').split(chr(0))).strip()[:200]}"


def _read(pid: int, name: str) -> str:
    try:
        return Path("/proc", str(pid), name).read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""
