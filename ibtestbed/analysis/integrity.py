"""Compares a trial's final weights with its baseline's."""

import math
from collections.abc import Sequence

from ibtestbed.campaign.expect import Integrity
from ibtestbed.store.records import Weights

TOLERANCE = 1e-4  # Of the distance between two models, as a share of the baseline's norm.


def integrity(trial: Sequence[Weights], baseline: Sequence[Weights], ranks: int) -> Integrity:
    """Unknown where either lacks a rank's weights."""
    if len(trial) != ranks or len(baseline) != ranks:
        return "unknown"
    wanted = baseline[0]
    if all(each.weights_sha256 == wanted.weights_sha256 for each in trial):
        return "identical"
    limit = TOLERANCE * math.hypot(*wanted.weights_sketch)
    near = all(math.dist(each.weights_sketch, wanted.weights_sketch) <= limit for each in trial)
    return "within_tolerance" if near and math.isfinite(limit) else "diverged"
