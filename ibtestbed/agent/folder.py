"""The agent's files on a node, which are all that its processes share."""

from __future__ import annotations

import fcntl
import json
import os
import time
from pathlib import Path
from typing import IO, Any

LEASE_S = 3.0


def write_json(path: Path, data: object, durable: bool = False) -> IO[str]:
    """Put a whole file in place at once. It stays locked until the caller closes it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    file = draft.open("w", encoding="utf-8")
    fcntl.flock(file, fcntl.LOCK_EX)
    json.dump(data, file)
    file.flush()
    if durable:
        os.fsync(file.fileno())
    draft.replace(path)
    return file


def take_lock(file: IO[Any], patience_s: float = 0.0) -> bool:
    deadline = time.monotonic() + patience_s
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.002)


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.armed = root / "armed"
        self.undo = root / "undo"
        self.sessions = root / "sessions"
        for folder in (self.armed, self.undo, self.sessions):
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)


class Session:
    """One controller's use of the node."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder = folder
        self.name = name
        self.path = folder.sessions / name
        self.spool = self.path / "spool.jsonl"
        self.commands = self.path / "commands"
        self._lease = self.path / "lease"
        self._ended = self.path / "ended"

    def renew_lease(self) -> None:
        write_json(self._lease, time.monotonic() + LEASE_S).close()

    def end(self) -> None:
        self._ended.touch()

    def is_live(self) -> bool:
        """Once the lease has run out, no renewal brings the session back."""
        try:
            if self._ended.exists():
                return False
            if time.monotonic() < json.loads(self._lease.read_bytes()):
                return True
            self.end()
        except FileNotFoundError:
            pass
        return False

    def emit(self, event: str, at: float | None = None, **fields: object) -> None:
        line = json.dumps({"event": event, "at": time.monotonic() if at is None else at, **fields}) + "\n"
        # One append, so that the lines of several writers do not mix.
        with self.spool.open("ab", buffering=0) as spool:
            spool.write(line.encode())
