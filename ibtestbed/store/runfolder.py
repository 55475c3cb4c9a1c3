"""Writes and reads a run folder. Its record is only ever appended to."""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from ibtestbed.campaign.plan import Trial
from ibtestbed.errors import InputError
from ibtestbed.store.records import FORMAT, Event, PortSample, RunInfo

_INFO, _CAMPAIGN, _EVENTS, _COUNTERS = "run.json", "campaign.resolved.yml", "events.jsonl", "counters.jsonl"
SUMMARY, REPORT = "summary.json", "report.html"
_OWN_NAMES = (_INFO, _CAMPAIGN, SUMMARY, REPORT, "trials", "logs")
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)
_SAMPLE = TypeAdapter(PortSample)

_Line = TypeVar("_Line")


@dataclass(frozen=True)
class TrialRecord:
    trial: Trial
    events: list[Event]
    samples: list[PortSample]


class TrialWriter:
    """Each line reaches the system as it is written, so a killed controller loses none."""

    def __init__(self, folder: Path) -> None:
        self._logs = folder / "logs"
        self._logs.mkdir(parents=True)
        self._events = (folder / _EVENTS).open("xb")
        self._counters = (folder / _COUNTERS).open("xb")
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
        self._events.close()
        self._counters.close()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def check_unused(self) -> None:
        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file. Give --out a folder.")
        if taken := [name for name in _OWN_NAMES if (self.path / name).exists()]:
            what = "a run" if _INFO in taken else repr(taken[0])
            raise InputError(
                f"{self.path} already holds {what}, which is never overwritten. Give --out another folder."
            )

    def create(self, info: RunInfo, campaign_text: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.logs.mkdir()  # Of two runs that race for one folder, only one gets past this.
        except OSError as error:
            self.check_unused()
            raise InputError(f"Cannot make {self.path}: {error.strerror}. Give --out another folder.") from None
        (self.path / _CAMPAIGN).write_text(campaign_text, encoding="utf-8")
        (self.path / _INFO).write_text(info.model_dump_json() + "\n", encoding="utf-8")

    def start_trial(self, trial: Trial) -> TrialWriter:
        return TrialWriter(self.path / "trials" / trial.id)

    def holds_run(self) -> bool:
        return (self.path / _INFO).is_file()

    def info(self) -> RunInfo:
        if not self.holds_run():
            raise InputError(f"{self.path} is not a run folder: it has no {_INFO}.")
        file = self.path / _INFO
        try:
            data = json.loads(file.read_bytes())
            if data["format"] > FORMAT:
                raise InputError(f"{file} is in format {data['format']}, and this release reads {FORMAT}. Upgrade it.")
            return RunInfo.model_validate(data)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged: {_first_problem(error)}") from None

    def trials(self, info: RunInfo) -> Iterator[TrialRecord]:
        """Those that were started, in order."""
        for trial in info.plan.trials:
            folder = self.path / "trials" / trial.id
            if events := _read_lines(folder / _EVENTS, _EVENT):
                yield TrialRecord(trial, events, _read_lines(folder / _COUNTERS, _SAMPLE))


def _read_lines(file: Path, adapter: TypeAdapter[_Line]) -> list[_Line]:
    records = []
    lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            records.append(adapter.validate_json(line))
        except ValidationError as error:
            # A last line with no end is where the machine stopped.
            if line.strip() and line.endswith(b"\n"):
                raise InputError(f"{file}, line {number} is damaged: {_first_problem(error)}") from None
    return records


def _first_problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    return f"{type(error).__name__}: {error}"
