"""The measures that follow from when a job's steps finished."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SLOW_STEP = 3  # Baseline medians.
_LEAST_SLOW_STEP_S = 0.01  # A shorter wait is any busy machine's.


@dataclass(frozen=True)
class Progress:
    """Times count from the first finished step, which is left out: it holds the job's start-up.

    For a job that serves, each answer is a step, and a timely one is a sample.
    """

    finished_s: Floats  # Of each later step.
    samples: Floats  # In each of them, over all ranks.
    completed: bool
    end_s: float  # The last step of a job that completed; else when the job was over.

    @property
    def is_known(self) -> bool:
        """A user's program may complete and report no steps."""
        return bool(len(self.finished_s)) or not self.completed

    @cached_property
    def step_times_s(self) -> Floats:
        return np.diff(self.finished_s, prepend=0.0)

    @property
    def median_step_s(self) -> float:
        return float(np.median(self.step_times_s))


def horizon_s(trial: Progress, baseline: Progress | None) -> float:
    """A job that dies early is judged over the time that it should have run."""
    return max(trial.end_s, baseline.end_s if baseline else 0.0)


def throughput_per_s(trial: Progress, baseline: Progress | None) -> float:
    horizon = trial.end_s if trial.completed else horizon_s(trial, baseline)
    return float(trial.samples.sum()) / horizon if horizon else 0.0


def availability(trial: Progress, baseline: Progress) -> float:
    horizon = horizon_s(trial, baseline)
    slow_s = max(SLOW_STEP * baseline.median_step_s, _LEAST_SLOW_STEP_S)
    useful_s = float(np.minimum(trial.step_times_s, slow_s).sum())
    # A job that finishes before its baseline was not unavailable for the rest.
    spare_s = horizon - trial.end_s if trial.completed else 0.0
    return min(1.0, (useful_s + spare_s) / horizon)


def stall_s(trial: Progress) -> float:
    return float(np.diff(trial.finished_s, prepend=0.0, append=trial.end_s).max())
