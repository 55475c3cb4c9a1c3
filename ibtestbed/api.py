"""The Python interface. Import its names from ``ibtestbed`` itself."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from ibtestbed import planning, runner
from ibtestbed.analysis.run import analyse
from ibtestbed.analysis.summary import Summary
from ibtestbed.errors import InputError, LabError, unknown
from ibtestbed.jobs import describe_job
from ibtestbed.labs.provider import LabOptions
from ibtestbed.labs.registry import choose_lab
from ibtestbed.plan import Trial
from ibtestbed.records import Event, RequestEnded, StepFinished, number_of
from ibtestbed.report import frames, gate
from ibtestbed.store.runfolder import RunFolder

_Path = str | os.PathLike[str]
_LOG = logging.getLogger("ibtestbed")


@dataclass(frozen=True)
class Progress:
    """How far a run is. ``Campaign.run`` gives one to its ``progress`` callback at each change."""

    trial: str | None  # The ID of the trial in hand, or None before the first.
    trials_done: int
    trials_total: int  # It grows as a search adds trials.
    step: int  # The last step or request that the trial's first rank finished.
    activity: str  # It is "running" while the job runs.


class Run:
    """A run folder, as data frames. Get one from ``read_run`` or ``Campaign.run``."""

    def __init__(self, folder: RunFolder, summary: Summary) -> None:
        self._folder = folder
        self._summary = summary

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def passed(self) -> bool:
        """Whether every planned trial was run, each scenario has a valid repeat, and every ``expect`` held."""
        try:
            return gate.passes(self._summary) and len(self._summary.trials) == self._summary.trials_planned
        except LabError:
            return False

    @cached_property
    def trials(self) -> pd.DataFrame:
        """A row for each trial, with its measures."""
        return frames.trials(self._summary)

    @cached_property
    def faults(self) -> pd.DataFrame:
        """A row for each fault of each trial."""
        return frames.faults(self._summary)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """A row for each scenario, point and measure, with its interval and verdict."""
        return frames.effects(self._summary)

    @cached_property
    def searches(self) -> pd.DataFrame:
        """A row for each search, with its bracket."""
        return frames.searches(self._summary)

    def steps(self, trial: str | None = None) -> pd.DataFrame:
        """A row for each rank's step, or each request, of one trial or of all."""
        return frames.steps(self._folder, self._known(trial))

    def counters(self, trial: str | None = None) -> pd.DataFrame:
        """A row for each reading of a port, in one trial or in all."""
        return frames.counters(self._folder, self._known(trial))

    def _known(self, trial: str | None) -> str | None:
        if trial is not None and trial not in self._summary.by_id:
            raise InputError(unknown("trial", trial, self._summary.by_id))
        return trial

    def __repr__(self) -> str:
        return f"<Run of {self._summary.campaign!r}: {len(self._summary.trials)} trials in {self.path}>"


class Campaign:
    """A campaign that has been checked against its lab. Get one from ``load_campaign``."""

    def __init__(self, planned: planning.PlannedCampaign) -> None:
        self._planned = planned

    @property
    def name(self) -> str:
        return self._planned.plan.name

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each planned trial."""
        rows = [
            (each.id, each.title, each.repeat, describe_job(each.job), "; ".join(fault.text for fault in each.faults))
            for each in self._planned.plan.trials
        ]
        return pd.DataFrame(rows, columns=["id", "title", "repeat", "job", "faults"])

    def run(
        self,
        out: _Path | None = None,
        *,
        resume: bool = False,
        yes: bool = False,
        junit: _Path | None = None,
        progress: Callable[[Progress], None] | None = None,
    ) -> Run:
        """Run it as ``ibtestbed run`` does. A broken ``expect`` raises nothing: see ``Run.passed``."""
        if progress is not None and not callable(progress):
            raise InputError(f"`progress` must be a function that takes a Progress, and is {progress!r}.")
        folder, junit_file = _folder(out, resume), Path(junit) if junit else None
        folder.check_junit(junit_file)
        observer = _Observer(yes, progress)
        summary = runner.run(self._planned, folder, observer, junit_file)
        observer.raise_callbacks_error()
        gate.require_judged(summary)
        return Run(folder, summary)

    def dry_run(self, out: _Path | None = None, *, resume: bool = False) -> str:
        """What ``ibtestbed run --dry-run`` prints. Nothing is run."""
        lines: list[str] = []
        planning.dry_run(self._planned, _folder(out, resume), lines.append, _LOG.warning)
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Campaign {self.name!r}: {len(self._planned.plan.trials)} trials>"


def load_campaign(
    source: _Path,
    *,
    inventory: _Path | Sequence[_Path] | None = None,
    lab: str | None = None,
    limit: str | None = None,
    vault_password_file: _Path | None = None,
    vault_password: str | None = None,
    become_password: str | None = None,
    only: str | Sequence[str] = (),
    repeats: int | None = None,
) -> Campaign:
    """Read a campaign's file, or a shipped one by its name. Raises InputError, with the line of each mistake."""
    inventories = [inventory] if isinstance(inventory, str | os.PathLike) else inventory or ()
    options = LabOptions(
        lab=lab,
        inventory=[os.fspath(each) for each in inventories if each],
        limit=limit,
        vault_password_file=Path(vault_password_file).absolute() if vault_password_file else None,
        vault_password=vault_password,
        become_password=become_password,
    )
    scenarios = [only] if isinstance(only, str) else only
    return Campaign(planning.plan_campaign(os.fspath(source), choose_lab(options, _LOG.warning), scenarios, repeats))


def read_run(path: _Path) -> Run:
    """Analyse a run folder, and write nothing. It needs no lab."""
    folder = RunFolder(Path(path).absolute())
    return Run(folder, analyse(folder))


def _folder(out: _Path | None, resume: bool) -> RunFolder:
    if resume and not out:
        raise InputError("To resume, give `out`: the folder of the run to finish.")
    return RunFolder(planning.choose_folder(Path(out) if out else None, resume).path.absolute())


class _Observer(runner.Observer):
    """Logs what the command would print, and tells the user's callback how far the run is."""

    def __init__(self, is_agreed: bool, callback: Callable[[Progress], None] | None) -> None:
        self._is_agreed = is_agreed
        self._callback = callback
        self._error: Exception | None = None
        self._state = Progress(trial=None, trials_done=0, trials_total=0, step=0, activity="starting")

    def say(self, text: str) -> None:
        _LOG.info(text)

    def warn(self, text: str) -> None:
        _LOG.warning(text)

    def confirm(self, blast_radius: planning.BlastRadius) -> bool:
        if self._is_agreed:
            blast_radius.show(self.say, self.warn)
            return True
        lines = [*blast_radius.lines, *(f"warning: {text}" for text in blast_radius.warnings), runner.QUESTION]
        try:
            return runner.is_yes(input("\n".join(lines)))
        except EOFError:
            raise InputError("Nobody is there to answer, so nothing was touched. `yes=True` answers for you.") from None

    @contextmanager
    def following(self, trials: Sequence[Trial]) -> Iterator[None]:
        self._state = replace(self._state, trials_total=len(trials))
        yield
        self._tell(replace(self._state, trials_done=self._state.trials_total, activity="analysing"))

    def trial_started(self, trial: Trial) -> None:
        done = self._state.trials_done + 1 if self._state.trial else 0
        self._tell(Progress(trial.id, done, max(self._state.trials_total, done + 1), step=0, activity="preparing"))
        self.raise_callbacks_error()

    def activity(self, text: str) -> None:
        self._tell(replace(self._state, activity=text))

    def see(self, event: Event) -> None:
        if isinstance(event, StepFinished | RequestEnded) and event.rank == 0:
            self._tell(replace(self._state, step=number_of(event), activity="running"))

    def raise_callbacks_error(self) -> None:
        if self._error:
            raise self._error

    def _tell(self, state: Progress) -> None:
        """The callback's error is kept until the trial is over, so that it cannot cut an undo short."""
        self._state = state
        if self._callback and not self._error:
            try:
                self._callback(state)
            except Exception as error:
                self._error = error
