"""The agent's commands. The archive lies in the folder that it works in."""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path

from . import attach, guard, serve, watchdog
from .folder import Folder, Session, write_json
from .steps import Step


def arm(folder: Folder, manager: str) -> None:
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
    guard.replay_at_boot(manager, folder)


def main() -> None:
    folder = Folder(Path(sys.argv[0]).resolve().parent)
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/local/sbin:/usr/sbin:/sbin"
    command, *arguments = sys.argv[1:]
    if command == "arm":
        arm(folder, arguments[0])
    elif command == "recover":
        print(json.dumps(watchdog.recover(folder, live_too=arguments[0] == "all")))
    elif command == "replay":
        sys.exit("; ".join(watchdog.recover(folder, live_too=False)["stuck"]) or None)
    elif command == "attach":
        attach.Line(Session(folder, arguments[0]), **json.loads(arguments[1])).serve()
    elif command == "serve":
        serve.Agent(Session(folder, arguments[0]), arguments[1]).serve()
    elif command == "watchdog":
        watchdog.watch(Session(folder, arguments[0]))
    else:
        sys.exit(f"unknown command {command!r}")
