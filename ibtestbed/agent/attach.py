"""The controller's line to a node: requests on stdin, and replies and spooled events on stdout.

It holds no state, so after a break another one takes up the spool where this one stopped.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
import time
from typing import Any

from . import serve, steps
from .folder import Session, take_lock

_TAIL_S = 0.05


def attach(session: Session, offset: int) -> None:
    if not session.path.exists():
        _open(session)
    out = threading.Lock()

    def send(line: bytes) -> None:
        with out:
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()

    def reply(request: dict[str, Any]) -> None:
        began = time.monotonic()
        code, output = steps.run(request["argv"]) if "argv" in request else (0, "")
        answer = {
            "reply": request["id"],
            "at": (began + time.monotonic()) / 2,
            "code": code,
            "output": output,
        }
        send(json.dumps(answer).encode() + b"\n")

    def tail() -> None:
        with session.spool.open("rb") as spool:
            spool.seek(offset)
            unfinished = b""
            while True:
                whole, newline, unfinished = (unfinished + spool.read()).rpartition(b"\n")
                if newline:
                    send(whole + newline)
                time.sleep(_TAIL_S)

    threading.Thread(target=tail, daemon=True).start()
    commands = os.fdopen(os.open(session.commands, os.O_RDWR), "wb", buffering=0)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        if request["do"] == "ping":
            if not _is_served(session):
                session.end()
                send(b'{"over": true}\n')
                break
            session.renew_lease()
            reply(request)
        elif request["do"] == "run":
            threading.Thread(target=reply, args=(request,), daemon=True).start()
        elif request["do"] == "end":
            session.end()
            break
        else:
            commands.write(line)
    os._exit(0)  # A thread may be part of the way through a write.


def _is_served(session: Session) -> bool:
    with (session.path / "serving").open("ab") as lock:
        return session.is_live() and not take_lock(lock)


def _open(session: Session) -> None:
    folder = session.folder
    for path in folder.sessions.iterdir():
        if not Session(folder, path.name).is_live() and not any(folder.undo.iterdir()):
            shutil.rmtree(path, ignore_errors=True)
    session.path.mkdir()
    session.spool.touch()
    os.mkfifo(session.commands)
    session.renew_lease()
    with (session.path / "serving").open("ab") as lock:
        take_lock(lock)
        serve.start("serve", session, keep=lock)
