"""Writes and reads a run folder. Its record is only ever appended to."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ibtestbed.campaign.plan import Plan, Trial
from ibtestbed.errors import InputError
from ibtestbed.store import attempts
from ibtestbed.store.attempts import TrialRecord as TrialRecord
from ibtestbed.store.records import FORMAT, Record, RunInfo
from ibtestbed.store.trial_writer import TrialWriter

_INFO, _CAMPAIGN = "run.json", "campaign.resolved.yml"
_ADDED, _RESUMED, _TRIALS = "added", "resumed.jsonl", "trials"
SUMMARY, REPORT = "summary.json", "report.html"
_OWN_NAMES = (_INFO, _CAMPAIGN, _ADDED, SUMMARY, REPORT, _TRIALS, "logs", "faults", "topology")
_PLAN = TypeAdapter(Plan)
_TRIAL = TypeAdapter(Trial)


class Resumption(Record):
    """One ``--resume``: when it began, on the clock of the events, and with which software."""

    started: float
    versions: dict[str, str]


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
        return [trial for trial in self.info().plan.trials if not self.is_done(trial)]

    def is_done(self, trial: Trial) -> bool:
        record = self.trial(trial)
        return record is not None and record.is_done

    def note_resumption(self, info: RunInfo) -> None:
        with (self.path / _RESUMED).open("a", encoding="utf-8") as file:
            file.write(Resumption(started=info.started, versions=info.versions).model_dump_json() + "\n")

    def resumptions(self) -> list[Resumption]:
        """Each time that the run was resumed, in order."""
        return attempts.read_lines(self.path / _RESUMED, TypeAdapter(Resumption), _RESUMED)[0]

    def add_trial(self, trial: Trial) -> None:
        """One that a search chose as it went."""
        (self.path / _ADDED).mkdir(exist_ok=True)
        (draft := self.path / _ADDED / "draft").write_bytes(_TRIAL.dump_json(trial) + b"\n")
        draft.replace(draft.with_name(f"{trial.id}.json"))

    def start_trial(self, trial: Trial) -> TrialWriter:
        """Each call begins a further attempt."""
        return TrialWriter(attempts.next_attempt(self.path / _TRIALS, trial))

    def holds_run(self) -> bool:
        return (self.path / _INFO).is_file()

    def info(self) -> RunInfo:
        """Its plan ends with the trials that were added."""
        info, files = self._first_info(), (self.path / _ADDED).glob("[0-9]*-*.json")
        added = map(_read_added, files)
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
        """The record of each trial that was started, in order."""
        return filter(None, map(self.trial, info.plan.trials))

    def trial(self, trial: Trial) -> TrialRecord | None:
        """The last attempt that reached its end, or else the last that was begun. Damage is told, and never raised."""
        return attempts.read_trial(self.path / _TRIALS, trial)


def _read_added(file: Path) -> Trial:
    try:
        return _TRIAL.validate_json(file.read_bytes())
    except ValidationError as error:
        raise InputError(f"{file} is damaged: {_first_problem(error)}") from None


def _first_problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    return f"{type(error).__name__}: {error}"
