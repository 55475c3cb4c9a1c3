"""What a rank's output means."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from ibtestbed.analysis.causes import cause_of
from ibtestbed.campaign.plan import Job
from ibtestbed.engine import restarts
from ibtestbed.store.records import (
    Calibrated,
    Checkpointed,
    Completed,
    Evaluated,
    RankConnected,
    RequestEnded,
    Restarted,
    StepFinished,
    Symptom,
    Weights,
)

Report = (
    RankConnected
    | Completed
    | StepFinished
    | Evaluated
    | Checkpointed
    | Restarted
    | Calibrated
    | RequestEnded
    | Weights
    | Symptom
)
# By the key that a line of each has.
_REPORTS: dict[str, type[Report]] = {
    "step": StepFinished,
    "accuracy": Evaluated,
    "weights_sha256": Weights,
    "backend": RankConnected,
    "completions": Completed,
    "checkpoint_s": Checkpointed,
    "capacity_per_s": Calibrated,
    "request": RequestEnded,
}
_OWN_KEYS = {"step", "samples", "loss", "accuracy", "weights_sha256", "checkpoint_s"}
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_NCCL_NETWORK = re.compile(r"NCCL INFO (?:Using network (\S+)|NET/\w+ : Using \[0\]\S+/(RoCE))")
_LARGEST_COUNT = 2**53


class Output:
    """Of a built-in workload, which prints JSON lines."""

    def __init__(self, job: Job, rank: int) -> None:
        self._job = job
        self._rank = rank
        self._step = 0
        self._causes: set[str] = set()

    def read(self, line: str, t: float) -> tuple[list[Report], bool]:
        """And whether the line belongs in the rank's log."""
        values = self._values(line)
        reports = list(self._reports(values, {"rank": self._rank, "t": t}))
        is_logged = self._job.is_own or not reports
        if network := _NCCL_NETWORK.search(line):
            reports.append(RankConnected(t=t, rank=self._rank, backend="nccl", network=network[1] or network[2]))
        if restarts.SIGN in line:
            reports.append(Restarted(t=t, rank=self._rank))
        is_nan = any(isinstance(each, StepFinished) and not math.isfinite(each.loss or 0) for each in reports)
        cause = "nan" if is_nan else cause_of(line) if is_logged else None
        if cause and cause not in self._causes:
            self._causes.add(cause)
            reports.append(Symptom(t=t, rank=self._rank, cause=cause, text=line.strip()[:500]))
        return reports, is_logged

    def _values(self, line: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            if line.lstrip().startswith("{"):
                return dict(json.loads(line))
        return {}

    def _reports(self, values: dict[str, Any], stamp: dict[str, Any]) -> Iterator[Report]:
        for kind in (kind for key, kind in _REPORTS.items() if key in values):
            with contextlib.suppress(ValidationError):
                report = kind.model_validate({"step": self._step} | values | stamp)
                self._step = report.step if isinstance(report, StepFinished) else self._step
                yield report


class OwnOutput(Output):
    """Of the user's program: by their patterns, or with none from its JSON lines. Steps are numbered to rise."""

    def __init__(self, job: Job, rank: int) -> None:
        super().__init__(job, rank)
        self._patterns = {key: re.compile(text) for key, text in job.settings["metrics"].items()}
        self._printed: int | None = None
        self._stride = 1
        self._unclaimed: dict[str, Any] = {}  # From lines of their own, for the next step.
        self._numbered: dict[int, int] = {}  # The step that each printed number last stood for.
        self._has_restarted = False

    def _values(self, line: str) -> dict[str, Any]:
        self._has_restarted |= restarts.SIGN in line
        values = self._matched(_COLOURS.sub("", line)) if self._patterns else super()._values(line)
        values = {key: value for key, value in values.items() if key in _OWN_KEYS and value is not None}
        numbers = {key: _number(value) for key, value in values.items() if key != "weights_sha256"}
        values = {key: value for key, value in (values | numbers).items() if value is not None}
        if 1 < values.get("accuracy", 0) <= 100:
            values["accuracy"] /= 100
        if self._patterns and "step" not in self._patterns and "loss" in values:
            values["step"] = (self._printed or 0) + 1
        self._unclaimed |= {key: values.pop(key) for key in ("samples", "loss") if key in values}
        printed = values.pop("step", None)
        if (
            printed is None
            or not abs(printed) < _LARGEST_COUNT
            or (int(printed) == self._printed and not self._has_restarted)
        ):
            return values
        # A number that falls is the next epoch's.
        if self._printed is not None and printed > self._printed:
            self._stride = int(printed) - self._printed
        step = max(1, int(printed)) if self._printed is None else self._step + self._stride
        if self._has_restarted and int(printed) <= (self._printed or 0):
            step = self._numbered.get(int(printed), max(1, self._step - (self._printed or 0) + int(printed)))
        self._numbered[int(printed)], self._has_restarted = step, False
        self._printed, own, self._unclaimed = int(printed), self._unclaimed, {}
        if not 0 <= own.get("samples", -1) < _LARGEST_COUNT:
            own["samples"] = self._job.settings["samples_per_step"]
        return values | own | {"step": step, "samples": round(own["samples"])}

    def _matched(self, line: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, pattern in self._patterns.items():
            if found := pattern.search(line):
                values[key] = found[1] if pattern.groups else (self._printed or 0) + 1
                if key == "accuracy" and line[found.end(1) :].lstrip().startswith("%"):
                    values[key] = f"{found[1]}%"
        return values


def _number(value: object) -> float | None:
    """A pattern such as ``\\S+`` may take in the comma or the full stop after it."""
    text = str(value).strip().rstrip(".,;:|])")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        text = text.replace(",", "")
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def output_of(job: Job, rank: int) -> Output:
    return (OwnOutput if job.is_own else Output)(job, rank)
