"""Compares a trial's final weights, or its answers, with its baseline's."""

import math
from collections.abc import Mapping, Sequence

from ibtestbed.analysis.timeline import Timeline
from ibtestbed.campaign.expect import Integrity
from ibtestbed.store.records import RequestEnded, Weights

TOLERANCE = 1e-4  # Of the distance between two models, as a share of the baseline's norm.


def integrity(trial: Timeline, baseline: Timeline | None) -> Integrity:
    if not baseline or not trial.progress.completed:
        return "unknown"
    if trial.requests and baseline.requests:
        return _of_answers(trial.requests.answers, baseline.requests.answers)
    if (share := trial.steps.share_right()) is not None:
        return "identical" if share == 1 else "diverged"
    return _of_weights(trial.weights, baseline.weights, trial.trial.job.is_own)


def _of_answers(trial: Mapping[int, RequestEnded], baseline: Mapping[int, RequestEnded]) -> Integrity:
    if not (pairs := [(trial[number], baseline[number]) for number in trial.keys() & baseline.keys()]):
        return "unknown"
    if any(own.answer != wanted.answer for own, wanted in pairs):
        return "diverged"
    return "identical" if all(own.checksum == wanted.checksum for own, wanted in pairs) else "within_tolerance"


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
