"""Writes one attempt at a trial into its folder."""

import os
import threading
from pathlib import Path

from ibtestbed.store.records import Event, PortSample

EVENTS, COUNTERS = "events.jsonl", "counters.jsonl"


class TrialWriter:
    """Each line reaches the system as it is written, so a killed controller loses none."""

    def __init__(self, folder: Path) -> None:
        self._logs = folder / "logs"
        self._logs.mkdir(parents=True)
        self._events = (folder / EVENTS).open("xb")
        self._counters = (folder / COUNTERS).open("xb")
        self._guard = threading.Lock()

    def write(self, record: Event | PortSample) -> None:
        file = self._counters if isinstance(record, PortSample) else self._events
        with self._guard:
            file.write(record.model_dump_json(exclude_none=True).encode() + b"\n")
            file.flush()

    def log(self, rank: int, text: str) -> None:
        with (self._logs / f"rank{rank}.log").open("a", encoding="utf-8") as log:
            log.write(text)

    def close(self) -> None:
        for file in (self._counters, self._events):
            with file:
                os.fsync(file.fileno())
