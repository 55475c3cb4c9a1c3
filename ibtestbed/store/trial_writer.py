"""Writes one attempt at a trial into its folder."""

import os
import threading
import time
from collections import deque
from pathlib import Path

from ibtestbed.errors import LabError
from ibtestbed.store.records import Event, PortSample

EVENTS, COUNTERS = "events.jsonl", "counters.jsonl"
LOG_BYTES = 16 << 20
_LOG_END_BYTES = 4 << 20  # Of a longer log's start, and of its end, this much is kept.
_PATIENCE_S = 10.0
_MOST_WAITING_BYTES = 64 << 20


class _Lines:
    """A file that only ever holds whole lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._handle: int | None = None
        self._size_bytes = 0

    def append(self, data: bytes) -> None:
        """All of it, or none."""
        if self._handle is None:
            self._handle = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        written = 0
        try:
            while written < len(data):
                written += os.write(self._handle, data[written:])
        except BaseException:
            os.ftruncate(self._handle, self._size_bytes)
            raise
        self._size_bytes += written

    def close(self) -> None:
        if self._handle is not None:
            handle, self._handle = self._handle, None
            try:
                os.fsync(handle)
            finally:
                os.close(handle)


class _Log(_Lines):
    """At its limit, its middle is cut out. The start has the settings, and the end has the error."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._start_bytes = 0
        self._given_bytes = 0
        self._uncut = b""  # The end, while it is being put back.

    def append(self, data: bytes) -> None:
        if self._handle is not None and self._size_bytes + len(data) > LOG_BYTES:
            self._start_bytes = self._start_bytes or os.pread(self._handle, _LOG_END_BYTES, 0).rfind(b"\n") + 1
            end = os.pread(self._handle, _LOG_END_BYTES, self._size_bytes - _LOG_END_BYTES).partition(b"\n")[2]
            left_out = self._given_bytes - self._start_bytes - len(end)
            note = f"[ibtestbed: {left_out:,} bytes are left out here, to keep this log under {LOG_BYTES >> 20} MiB]\n"
            os.ftruncate(self._handle, self._start_bytes)
            self._size_bytes, self._uncut = self._start_bytes, note.encode() + end
        super().append(self._uncut + data)
        self._uncut = b""
        self._given_bytes += len(data)


class TrialWriter:
    """Each line reaches the system as it is written, so a killed controller loses none. Any thread may write.

    What the disk does not take waits in memory, in order, so a trial's end is on disk only if all before it is.
    If the disk goes on refusing, every call from then on raises a ``LabError`` that names the file.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / "logs").mkdir(parents=True)
        self._events, self._counters = _Lines(folder / EVENTS), _Lines(folder / COUNTERS)
        self._logs: dict[int, _Log] = {}
        self._waiting: deque[tuple[_Lines, bytes]] = deque()
        self._waiting_bytes = 0
        self._refused_at: float | None = None
        self._failure = ""
        self._guard = threading.RLock()
        for file in (self._events, self._counters):
            self._add(file, b"")

    def write(self, record: Event | PortSample) -> None:
        file = self._counters if isinstance(record, PortSample) else self._events
        self._add(file, record.model_dump_json(exclude_none=True).encode() + b"\n")

    def log(self, rank: int, text: str) -> None:
        with self._guard:
            if rank not in self._logs:
                self._logs[rank] = _Log(self._folder / "logs" / f"rank{rank}.log")
            self._add(self._logs[rank], text.encode(errors="replace"))

    def close(self) -> None:
        with self._guard:
            try:
                while self._waiting:
                    time.sleep(0.05)
                    self._flush()
            finally:
                for file in (*self._logs.values(), self._counters, self._events):
                    try:
                        file.close()
                    except OSError as error:
                        self._give_up(file, error)
            self._require_sound()

    def _add(self, file: _Lines, data: bytes) -> None:
        with self._guard:
            self._require_sound()
            self._waiting.append((file, data))
            self._waiting_bytes += len(data)
            self._flush()
            self._require_sound()

    def _flush(self) -> None:
        while self._waiting:
            # It is taken off first, so that an interrupt cannot have it written twice.
            file, data = self._waiting.popleft()
            try:
                file.append(data)
            except OSError as error:
                self._waiting.appendleft((file, data))
                self._refused_at = self._refused_at or time.monotonic()
                if time.monotonic() - self._refused_at > _PATIENCE_S or self._waiting_bytes > _MOST_WAITING_BYTES:
                    self._give_up(file, error)
                return
            self._waiting_bytes -= len(data)
        self._refused_at = None

    def _give_up(self, file: _Lines, error: OSError) -> None:
        advice = "Put that right, and go on with --resume."
        self._failure = self._failure or f"Cannot write {file.path}: {error.strerror}. {advice}"
        self._waiting.clear()

    def _require_sound(self) -> None:
        if self._failure:
            raise LabError(self._failure)
