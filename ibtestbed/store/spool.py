"""Batches of points on disk, up to a size. Beyond it, the oldest are dropped."""

import contextlib
import gzip
import time
import zlib
from collections import deque
from pathlib import Path

_BLOCK_BYTES = 4096  # No file takes less of a disk.


class Spool:
    """A file's name is when it was written, and how many points it has. It takes up what an earlier one left."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.dropped = 0
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._files = deque((file.name, _taken(file)) for file in sorted(folder.glob("[0-9]*-[0-9]*.gz")))
        self._size_bytes = sum(size for _, size in self._files)

    @property
    def waiting(self) -> int:
        return sum(_points(name) for name, _ in self._files)

    def put(self, body: str) -> None:
        points = body.count("\n") + 1
        file = self._folder / f"{time.time_ns()}-{points}.gz"
        try:
            file.write_bytes(gzip.compress(body.encode(), 1))
            self._files.append((file.name, _taken(file)))
        except OSError:  # The disk is full.
            file.unlink(missing_ok=True)
            self.dropped += points
            return
        self._size_bytes += self._files[-1][1]
        while self._size_bytes > self._limit_bytes:
            self.dropped += self.drop_oldest()

    def oldest(self) -> str | None:
        while self._files:
            with contextlib.suppress(OSError, EOFError, zlib.error):  # A crash may have cut it short.
                if body := gzip.decompress((self._folder / self._files[0][0]).read_bytes()):
                    return body.decode()
            self.dropped += self.drop_oldest()
        return None

    def drop_oldest(self) -> int:
        name, size = self._files.popleft()
        (self._folder / name).unlink(missing_ok=True)
        self._size_bytes -= size
        return _points(name)


def _taken(file: Path) -> int:
    return -(-file.stat().st_size // _BLOCK_BYTES) * _BLOCK_BYTES


def _points(name: str) -> int:
    return int(name.removesuffix(".gz").partition("-")[2])
