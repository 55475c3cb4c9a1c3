"""The measures that follow from when a job's steps finished."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SLOW_STEP = 3  # Baseline medians.
_WINDOW_S, _WINDOW_STEPS, _WINDOWS_IN_A_ROW = 0.5, 10, 3
_HEALTHY_SHARE, _WIDEST_SHARE = 0.9, 0.5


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

    def window_rates(self, start_s: float, window_s: float) -> Floats:
        """Samples a second in each whole window from a moment on. A step's work is spread over its time."""
        edges = start_s + window_s * np.arange(max(0, int((self.end_s - start_s) / window_s + 1e-9)) + 1)
        done = np.interp(edges, np.append(0.0, self.finished_s), np.append(0.0, np.cumsum(self.samples)))
        return np.asarray(np.diff(done) / window_s)


def horizon_s(trial: Progress, baseline: Progress | None) -> float:
    """A job that dies early is judged over the time that it should have run."""
    return max(trial.end_s, baseline.end_s if baseline else 0.0)


def throughput_per_s(trial: Progress, baseline: Progress | None) -> float:
    horizon = horizon_s(trial, baseline)
    return float(trial.samples.sum()) / horizon if horizon else 0.0


def availability(trial: Progress, baseline: Progress) -> float:
    horizon = horizon_s(trial, baseline)
    useful_s = float(np.minimum(trial.step_times_s, SLOW_STEP * baseline.median_step_s).sum())
    # A job that finishes before its baseline was not unavailable for the rest.
    spare_s = horizon - trial.end_s if trial.completed else 0.0
    return min(1.0, (useful_s + spare_s) / horizon)


def stall_s(trial: Progress, baseline: Progress | None) -> float:
    end_s = trial.end_s if trial.completed else horizon_s(trial, baseline)
    return float(np.diff(trial.finished_s, prepend=0.0, append=end_s).max())


@dataclass(frozen=True)
class RecoveryRule:
    window_s: float
    least_rate_per_s: float

    @classmethod
    def of(cls, baseline: Progress) -> "RecoveryRule":
        """90% of the baseline's median, widened to its 5th percentile where a healthy job varies more than that."""
        window_s = max(_WINDOW_S, _WINDOW_STEPS * baseline.median_step_s)
        rates = baseline.window_rates(0.0, window_s)
        if not len(rates):
            return cls(window_s, _HEALTHY_SHARE * throughput_per_s(baseline, None))
        median, low = np.median(rates), np.percentile(rates, 5)
        return cls(window_s, float(np.clip(low, _WIDEST_SHARE * median, _HEALTHY_SHARE * median)))

    @property
    def span_s(self) -> float:
        """How long it takes to be seen."""
        return _WINDOWS_IN_A_ROW * self.window_s

    def recovery_s(self, trial: Progress, injected_s: float) -> float | None:
        """None if the trial ended first."""
        in_a_row = 0
        for number, rate in enumerate(trial.window_rates(injected_s, self.window_s), 1):
            in_a_row = in_a_row + 1 if rate >= self.least_rate_per_s else 0
            if in_a_row == _WINDOWS_IN_A_ROW:
                return (number - in_a_row) * self.window_s
        return None
