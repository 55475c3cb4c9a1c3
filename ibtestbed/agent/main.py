"""The agent's commands. The archive lies in the folder that it works in."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

from . import attach, serve, watchdog
from .folder import Folder, Session, write_json
from .steps import Step


def arm(folder: Folder) -> None:
    """Keep the faults' steps, read from stdin, until the controller names the time."""
    faults: dict[str, list[Step]] = {}
    for step in json.load(sys.stdin.buffer):
        for argv in (step["inject"], step["revert"], step["read"]):
            if not all(isinstance(word, str) for word in argv):
                sys.exit(f"each word of a command must be a string: {argv}")
            if not shutil.which(argv[0]):
                sys.exit(f"{argv[0]} is not installed on this node")
        faults.setdefault(step["fault"], []).append(step)
    for name, steps in faults.items():
        write_json(folder.armed / f"{name}.json", steps).close()


def main() -> None:
    folder = Folder(Path(sys.argv[0]).resolve().parent)
    command, *arguments = sys.argv[1:]
    if command == "arm":
        arm(folder)
    elif command == "recover":
        print(json.dumps(watchdog.recover(folder)))
    elif command == "attach":
        attach.attach(Session(folder, arguments[0]), int(arguments[1]))
    elif command == "serve":
        serve.Agent(Session(folder, arguments[0])).serve()
    elif command == "watchdog":
        watchdog.watch(Session(folder, arguments[0]))
    else:
        sys.exit(f"unknown command {command!r}")
