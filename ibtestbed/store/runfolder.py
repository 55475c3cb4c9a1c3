"""Writes and reads a run folder. Its record is only ever appended to."""

import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from ibtestbed.campaign.plan import Plan, Trial
from ibtestbed.errors import InputError
from ibtestbed.store.records import FORMAT, Event, PortSample, RunInfo, TrialEnded
from ibtestbed.store.trial_writer import COUNTERS, EVENTS, TrialWriter

_INFO, _CAMPAIGN = "run.json", "campaign.resolved.yml"
_ADDED = "added"
SUMMARY, REPORT = "summary.json", "report.html"
_OWN_NAMES = (_INFO, _CAMPAIGN, _ADDED, SUMMARY, REPORT, "trials", "logs", "faults", "topology")
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)
_SAMPLE = TypeAdapter(PortSample)
_PLAN = TypeAdapter(Plan)
_TRIAL = TypeAdapter(Trial)

_Line = TypeVar("_Line")


@dataclass(frozen=True)
class TrialRecord:
    trial: Trial
    events: list[Event]
    samples: list[PortSample]
    attempt: int = 1
    # Why the events, or the counters, are not whole. Each is empty if they are.
    events_damage: str = ""
    counters_damage: str = ""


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

    def create(self, info: RunInfo, campaign_text: str, files: Mapping[str, bytes]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.logs.mkdir()  # Of two runs that race for one folder, only one gets past this.
        except OSError as error:
            self.check_unused()
            raise InputError(f"Cannot make {self.path}: {error.strerror}. Give --out another folder.") from None
        for name, content in {_CAMPAIGN: campaign_text.encode(), **files}.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_bytes(content)
        (draft := self.logs / _INFO).write_text(info.model_dump_json() + "\n", encoding="utf-8")
        draft.replace(self.path / _INFO)

    def missing(self, plan: Plan, files: Mapping[str, bytes]) -> list[Trial]:
        """The trials that did not reach their own end, of a run that must be of this very plan."""
        began = self._first_info().plan
        if _PLAN.dump_json(began) != _PLAN.dump_json(plan):
            what = "fabric" if began.topology != plan.topology else "campaign, or another choice of --only"
            raise InputError(f"{self.path} was begun with another {what}, so it cannot be resumed with this one.")
        for name, content in files.items():
            if (self.path / name).is_file() and (self.path / name).read_bytes() != content:
                raise InputError(f"{self.path} was begun with another {name}, so it cannot be resumed with this one.")

        def is_done(folder: Path) -> bool:
            ends = (event for event in _read_lines(folder / EVENTS, _EVENT) if isinstance(event, TrialEnded))
            return any(end.ending in ("finished", "hung") for end in ends)

        return [trial for trial in self.info().plan.trials if not any(map(is_done, self._attempts(trial)[:-1]))]

    def note_resumption(self, info: RunInfo) -> None:
        with (self.path / "resumed.jsonl").open("a", encoding="utf-8") as file:
            file.write(info.model_dump_json(include={"started", "versions"}) + "\n")

    def add_trial(self, trial: Trial) -> None:
        """One that a search chose as it went."""
        (self.path / _ADDED).mkdir(exist_ok=True)
        (draft := self.path / _ADDED / "draft").write_bytes(_TRIAL.dump_json(trial) + b"\n")
        draft.replace(draft.with_name(f"{trial.id}.json"))

    def start_trial(self, trial: Trial) -> TrialWriter:
        return TrialWriter(self._attempts(trial)[-1])

    def _attempts(self, trial: Trial) -> list[Path]:
        """The folders of those that were begun, and of the next."""
        folders = [self.path / "trials" / trial.id]
        while folders[-1].exists():
            folders.append(folders[0].with_name(f"{trial.id}.{len(folders) + 1}"))
        return folders

    def holds_run(self) -> bool:
        return (self.path / _INFO).is_file()

    def info(self) -> RunInfo:
        """Its plan ends with the trials that were added."""
        info, files = self._first_info(), (self.path / _ADDED).glob("[0-9]*-*.json")
        added = (trial for file in files for trial in _read_lines(file, _TRIAL))
        trials = (*info.plan.trials, *sorted(added, key=lambda trial: int(trial.id.partition("-")[0])))
        return info.model_copy(update={"plan": replace(info.plan, trials=trials)})

    def _first_info(self) -> RunInfo:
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
        """The last attempt at each that was started, in order."""
        return filter(None, map(self.trial, info.plan.trials))

    def trial(self, trial: Trial) -> TrialRecord | None:
        for attempt, folder in reversed(list(enumerate(self._attempts(trial), 1))):
            if events := _read_lines(folder / EVENTS, _EVENT):
                return TrialRecord(trial, events, _read_lines(folder / COUNTERS, _SAMPLE), attempt)
        return None


def _read_lines(file: Path, adapter: TypeAdapter[_Line]) -> list[_Line]:
    records = []
    lines = io.BytesIO(file.read_bytes() if file.exists() else b"")
    read = adapter.validator.validate_json
    for number, line in enumerate(lines, 1):
        try:
            records.append(read(line))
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
