"""On the node's rank: ``ranks signal KILL|STOP|CONT``, ``ranks show``, ``ranks flips add|remove|show NAME ...``."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket

from .. import processes
from ..folder import Folder, write_json
from ..steps import StepError


def enrol(folder: Folder, pid: int, flips: str) -> None:
    """With its start time, so that no later process with its id is taken for it."""
    write_json(folder.root / "rank.json", [pid, processes.status(pid)[2], flips]).close()


def _find(folder: Folder) -> tuple[str, int, str]:
    with contextlib.suppress(FileNotFoundError, ValueError):  # A power cut can leave it empty.
        pid, started, flips = json.loads((folder.root / "rank.json").read_bytes())
        state, _, now_started = processes.status(pid)
        if now_started == started and state not in "XZ":
            return "stopped" if state == "T" else "running", pid, flips
    return "gone", 0, ""


def _ask(address: str, words: list[str]) -> str:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(5)
        link.connect(f"\0{address}")
        link.sendall(json.dumps(words).encode() + b"\n")
        return link.makefile().readline().strip()


def main(folder: Folder, verb: str, *words: str) -> None:
    state, pid, flips = _find(folder)
    if verb == "show" or state == "gone":
        print(state)
    elif verb == "signal":
        processes.signal_all(processes.family(pid), signal.Signals[f"SIG{words[0]}"])
    else:
        try:
            print(_ask(flips, [*words, os.environ.get("IBTESTBED_SEED", "0")]))
        except OSError as error:
            raise StepError(f"the rank does not answer: {error}") from None
