"""What the ranks print and do, kept on the node only until the controller has dealt with it."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import select
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_FULL_BYTES = 1 << 20
_BATCH_BYTES = 1 << 15
_BATCH_S = 0.02
_IDLE_S = 0.5
_PIPE_BYTES = 1 << 20  # The most that a pipe holds, so one read empties it.
_STAMP_BYTES = 24


class Outbox:
    """A folder with a numbered file for each event. The controller's line deletes those that have been dealt with."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        self._sizes: deque[int] = deque()  # Of the latest files, which may still be there.
        self._size_bytes = 0
        self._guard = threading.Lock()

    def put(self, event: str, **fields: object) -> None:
        with self._guard:
            line = json.dumps({"event": event, "at": time.monotonic(), "serial": self._count, **fields}) + "\n"
            draft = self._folder / "draft"
            draft.write_bytes(line.encode())
            draft.replace(self._folder / str(self._count))
            self._count += 1
            self._sizes.append(len(line))
            self._size_bytes += len(line)

    def is_full(self) -> bool:
        with self._guard:
            while self._size_bytes > _FULL_BYTES:
                if (self._folder / str(self._count - len(self._sizes))).exists():
                    return True
                self._size_bytes -= self._sizes.popleft()
            return False


class Pipes:
    """Reads a rank's stdout and stderr into the outbox, in batches of pieces: a time, a stream's number and text.

    While the outbox is full nothing is read, so a rank that prints without end waits, as it would for a terminal.
    """

    def __init__(self, pipes: Sequence[int], outbox: Outbox, tags: dict[str, Any]) -> None:
        self._streams = {pipe: number for number, pipe in enumerate(pipes)}
        self._decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in pipes}
        self._outbox = outbox
        self._tags = tags
        self._pieces: list[tuple[float, int, str]] = []
        self._size_bytes = 0
        self._send_at: float | None = None
        self._held_s = 0.0
        self._guard = threading.RLock()
        for pipe in pipes:
            os.set_blocking(pipe, False)

    def follow(self) -> None:
        """Until both have been closed, at either end."""
        try:
            while pipes := self._open_pipes():
                self._await_room()
                wait_s = _IDLE_S if (send_at := self._send_at) is None else max(0.0, send_at - time.monotonic())
                ready = select.select(pipes, [], [], wait_s)[0]
                with self._guard:
                    self._read(ready)
                    if self._size_bytes >= _BATCH_BYTES or (self._send_at and time.monotonic() >= self._send_at):
                        self._send()
        finally:
            self.close()
            for pipe in self._decoders:
                os.close(pipe)

    def drain(self, then: str = "") -> None:
        """Send all that has been printed, whether or not there is room, and then a line of the agent's own."""
        with self._guard:
            self._read(list(self._streams))
            if then:
                self._pieces.append((time.monotonic(), 1, then))
            if self._pieces:
                self._send()

    def close(self) -> None:
        with self._guard:
            self.drain()
            self._streams, self._send_at = {}, None

    def _open_pipes(self) -> list[int]:
        with self._guard:
            return list(self._streams)

    def _await_room(self) -> None:
        began = time.monotonic()
        if self._outbox.is_full():
            while self._streams and self._outbox.is_full():
                time.sleep(0.002)
            self._held_s += time.monotonic() - began

    def _read(self, pipes: Sequence[int]) -> None:
        for pipe in pipes:
            if pipe not in self._streams:
                continue
            with contextlib.suppress(BlockingIOError):
                data, at = os.read(pipe, _PIPE_BYTES), time.monotonic()
                if text := self._decoders[pipe].decode(data, final=not data):
                    self._pieces.append((round(at, 6), self._streams[pipe], text))
                    self._size_bytes += len(text) + _STAMP_BYTES
                    self._send_at = self._send_at or at + _BATCH_S
                if not data:
                    del self._streams[pipe]

    def _send(self) -> None:
        """A line with no end may be a progress bar. Another batch follows it, even an empty one, to show the pause."""
        self._outbox.put("output", pieces=self._pieces, held_s=self._held_s, **self._tags)
        last_texts = {stream: text for _, stream, text in self._pieces}.values()
        is_whole = all(text.endswith("\n") for text in last_texts)
        self._pieces, self._size_bytes, self._send_at = [], 0, None if is_whole else time.monotonic() + _BATCH_S
