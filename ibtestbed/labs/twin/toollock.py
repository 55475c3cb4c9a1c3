"""Keeps the InfiniBand tools out while the twin does in several steps what firmware does in one."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ibtestbed.slot import try_lock

_PATIENCE_S = 1.0


class ToolLock:
    """The tools' wrappers hold the same file shared."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab")
        self._refused_since: float | None = None

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Whether to go ahead now. It never blocks, and a stopped tool cannot hold the twin up for long."""
        if try_lock(self._file):
            self._refused_since = None
        elif self._refused_since is None:
            self._refused_since = time.monotonic()
        try:
            yield self._refused_since is None or time.monotonic() - self._refused_since > _PATIENCE_S
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
