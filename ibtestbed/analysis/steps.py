"""The steps of a job that trains, or that runs collectives."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from ibtestbed.analysis.progress import Floats
from ibtestbed.analysis.summary import CollectiveSummary, RankTimes
from ibtestbed.campaign.plan import Job
from ibtestbed.store.records import CollectiveTime, Evaluated, Restarted, StepFinished


@dataclass(frozen=True)
class Curve:
    steps: Floats
    at_s: Floats
    values: Floats

    @classmethod
    def of(cls, points: Sequence[tuple[float, float, float]]) -> "Curve":
        return cls(*np.array(points, dtype=float).reshape(-1, 3).T)

    @property
    def final(self) -> float | None:
        return float(self.values[-1]) if len(self.values) and np.isfinite(self.values[-1]) else None

    def first_reaching_s(self, value: float) -> float | None:
        return next((max(0.0, float(at_s)) for at_s in self.at_s[self.values >= value]), None)


class Steps:
    """A step is finished when its slowest rank is. In the user's program, the first rank to report speaks for all."""

    def __init__(self, job: Job, reports: Sequence[StepFinished], evaluations: Sequence[Evaluated]) -> None:
        self._job = job
        speaker = min((report.rank for report in reports), default=0)
        by_step: defaultdict[int, dict[int, StepFinished]] = defaultdict(dict)
        last: dict[int, int] = {}
        setbacks: list[StepFinished] = []
        redone = dict.fromkeys([speaker] if job.is_own else range(len(job.nodes)), 0)
        for report in (report for report in reports if report.rank in redone):
            by_step[report.step].setdefault(report.rank, report)  # A step that is done again is not progress.
            if report.step <= last.get(report.rank, 0):
                redone[report.rank] += last[report.rank] - report.step + 1
                setbacks.append(report)
            last[report.rank] = report.step
        self.redone = min(redone.values())
        self._steps = [list(ranks.values()) for _, ranks in sorted(by_step.items()) if len(ranks) == len(redone)]
        judge = min((each.rank for each in evaluations), default=0)
        self._evaluations: list[Evaluated] = []
        for each in evaluations:
            is_thrown_away = any(each.t < again.t and again.step <= each.step for again in setbacks)
            if each.rank == judge and not is_thrown_away and each.step >= (self._evaluations or [each])[-1].step:
                self._evaluations.append(each)
        self.numbers = np.array([ranks[0].step for ranks in self._steps], dtype=float)
        self.finished: Floats = np.maximum.accumulate(
            [max(rank.t for rank in ranks) for ranks in self._steps], dtype=float
        )
        self.strides: Floats = np.diff(self.numbers)  # A program may report only every so many.
        self.samples: Floats = (
            np.array([sum(rank.samples for rank in ranks) for ranks in self._steps[1:]]) * self.strides
        )

    def losses(self, origin: float) -> Curve:
        """The mean over the ranks that see one."""
        return replace(self._losses, at_s=self._losses.at_s - origin)

    @cached_property
    def _losses(self) -> Curve:
        seen = ([rank.loss for rank in ranks if rank.loss is not None] for ranks in self._steps)
        points = zip(self.numbers, self.finished, seen, strict=True)
        return Curve.of([(step, at_s, sum(own) / len(own)) for step, at_s, own in points if own])

    def accuracies(self, origin: float) -> Curve:
        return Curve.of([(each.step, each.t - origin, each.accuracy) for each in self._evaluations])

    def held_out_losses(self, origin: float) -> Curve:
        known = (each for each in self._evaluations if each.held_out_loss is not None)
        return Curve.of([(each.step, each.t - origin, each.held_out_loss or 0.0) for each in known])

    @cached_property
    def rank_times(self) -> list[RankTimes]:
        times: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
        for report in (report for ranks in self._steps[1:] for report in ranks):
            if report.compute_s is not None and report.step_time_s is not None:
                times[report.rank].append((report.compute_s, max(0.0, report.step_time_s - report.compute_s)))
        return [
            RankTimes(rank, self._job.nodes[rank], *np.sum(own, axis=0).tolist()) for rank, own in sorted(times.items())
        ]

    def collectives(self) -> list[CollectiveSummary]:
        """As nccl-tests has them: the time is the mean over ranks and calls."""
        calls: defaultdict[tuple[str, int], list[CollectiveTime]] = defaultdict(list)
        for call in (call for ranks in self._steps[1:] for report in ranks for call in report.collectives or ()):
            calls[call.operation, call.size_bytes].append(call)
        ranks, found = len(self._job.nodes), []
        for (operation, size), own in calls.items():
            time_s = fmean(call.time_s for call in own)
            bus = size / time_s * (ranks - 1) / ranks * (2 if operation == "all_reduce" else 1)
            found.append(CollectiveSummary(operation, size, time_s, size / time_s, bus, sum(c.wrong for c in own)))
        return found

    def share_right(self) -> float | None:
        """Of the collectives' results, on every rank."""
        right = [not call.wrong for ranks in self._steps for report in ranks for call in report.collectives or ()]
        return fmean(right) if right else None


def renumbered(
    reports: list[StepFinished], evaluations: list[Evaluated], restarts: Sequence[Restarted], baseline: Steps
) -> tuple[list[StepFinished], list[Evaluated]]:
    """Of a user's program that restarted and then completed.

    One that counts its steps from each epoch's start may not show which epoch it went back to. It did the same work as
    its baseline, so its last start is counted back from the end. No earlier start began further on than a later one.
    """
    speaker = min((report.rank for report in reports), default=0)
    reports = [report for report in reports if report.rank == speaker]
    if not len(baseline.numbers) or not reports or (surplus := reports[-1].step - int(baseline.numbers[-1])) <= 0:
        return reports, evaluations
    restarted = sorted(each.t for each in restarts if each.rank == speaker)
    first_steps = {bisect(restarted, report.t): report.step for report in reversed(reports)}
    last_start = max(first_steps)
    if not last_start or (resumed_at := first_steps[last_start] - surplus) < baseline.numbers[0]:
        return reports, evaluations
    shifts = {start: max(0, step - resumed_at) for start, step in first_steps.items() if start}

    def step_of(event: StepFinished | Evaluated) -> dict[str, int]:
        return {"step": event.step - shifts.get(bisect(restarted, event.t), 0)}

    return (
        [each.model_copy(update=step_of(each)) for each in reports],
        [each.model_copy(update=step_of(each)) for each in evaluations],
    )
