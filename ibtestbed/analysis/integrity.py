"""Compares a trial's final weights, or its answers, with its baseline's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ibtestbed.analysis.timeline import Timeline
from ibtestbed.campaign.expect import Integrity
from ibtestbed.store.records import Weights

TOLERANCE = 1e-4  # Of the distance between two models, as a share of the baseline's norm.

Answer = tuple[tuple[int, ...] | None, int | None]  # The class or the tokens, and the checksum of the model's outputs.


@dataclass(frozen=True)
class Result:
    """What a job computed."""

    completed: bool
    answers: dict[int, Answer] | None  # By request.
    share_right: float | None  # Of its collectives.
    weights: list[Weights]
    may_be_shards: bool

    @classmethod
    def of(cls, timeline: Timeline) -> "Result":
        served = timeline.requests
        answers = {number: (each.answer, each.checksum) for number, each in served.answers.items()} if served else None
        share = timeline.steps.share_right()
        return cls(timeline.progress.completed, answers, share, timeline.weights, timeline.trial.job.is_own)


def integrity(trial: Result, baseline: Result | None) -> Integrity:
    if not baseline or not trial.completed:
        return "unknown"
    if trial.answers is not None and baseline.answers is not None:
        return _of_answers(trial.answers, baseline.answers)
    if trial.share_right is not None:
        return "identical" if trial.share_right == 1 else "diverged"
    return _of_weights(trial.weights, baseline.weights, trial.may_be_shards)


def _of_answers(trial: Mapping[int, Answer], baseline: Mapping[int, Answer]) -> Integrity:
    if not (pairs := [(trial[number], baseline[number]) for number in trial.keys() & baseline.keys()]):
        return "unknown"
    if any(own[0] != wanted[0] for own, wanted in pairs):
        return "diverged"
    return "identical" if all(own == wanted for own, wanted in pairs) else "within_tolerance"


def _of_weights(trial: Sequence[Weights], baseline: Sequence[Weights], may_be_shards: bool) -> Integrity:
    """Unknown where either lacks a rank's."""
    if not trial or [each.rank for each in trial] != [each.rank for each in baseline]:
        return "unknown"
    pairs = [(own, wanted if may_be_shards else baseline[0]) for own, wanted in zip(trial, baseline, strict=True)]
    if all(own.weights_sha256 == wanted.weights_sha256 for own, wanted in pairs):
        return "identical"
    limit = TOLERANCE * math.hypot(*baseline[0].weights_sketch)
    near = all(math.dist(own.weights_sketch, wanted.weights_sketch) < limit for own, wanted in pairs)
    return "within_tolerance" if near and math.isfinite(limit) else "diverged"
