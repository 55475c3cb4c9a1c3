"""Intervals and tests over repeats. The trial is the unit: its steps are not independent of each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import scipy  # It loads `stats` on first use, which the processes that only read trials are spared.

LEAST_REPEATS = 3
CONFIDENCE = 0.95
FALSE_DISCOVERIES = 0.05


@dataclass(frozen=True)
class Test:
    """With too few repeats there is only the mean."""

    mean: float
    low: float | None = None
    high: float | None = None
    p: float | None = None


def _spread(values: Sequence[float], resolution: float) -> float:
    """Repeats that agree to the last digit are still only known to the measure's resolution."""
    return max(stdev(values), resolution / math.sqrt(12))


def paired(differences: Sequence[float], resolution: float) -> Test:
    """Student's t, against no difference."""
    mean, count = fmean(differences), len(differences)
    if count < LEAST_REPEATS:
        return Test(mean)
    error = _spread(differences, resolution) / math.sqrt(count)
    reach = error * float(scipy.stats.t.ppf((1 + CONFIDENCE) / 2, count - 1))
    return Test(mean, mean - reach, mean + reach, 2 * float(scipy.stats.t.sf(abs(mean) / error, count - 1)))


def unpaired(one: Sequence[float], other: Sequence[float], resolution: float) -> Test:
    """Welch's t, of how much greater the other is."""
    gain = fmean(other) - fmean(one)
    if min(len(one), len(other)) < LEAST_REPEATS:
        return Test(gain)
    samples = (figure for each in (other, one) for figure in (fmean(each), _spread(each, resolution), len(each)))
    return Test(gain, p=float(scipy.stats.ttest_ind_from_stats(*samples, equal_var=False).pvalue))


def adjusted(ps: Sequence[float | None]) -> list[float | None]:
    """By Benjamini and Hochberg, over all the tests that could be made."""
    known = [p for p in ps if p is not None]
    corrected = iter(scipy.stats.false_discovery_control(known).reshape(-1).tolist() if known else ())
    return [None if p is None else next(corrected) for p in ps]


def censored_median(seen: Sequence[float], at_least: Sequence[float]) -> float | None:
    """Kaplan and Meier's. None where half were never seen to end."""
    if not seen:
        return None
    survival = scipy.stats.ecdf(scipy.stats.CensoredData(uncensored=seen, right=at_least)).sf
    steps = zip(survival.quantiles, survival.probabilities, strict=True)
    return next((float(at) for at, share in steps if share <= 0.5 + 1e-9), None)
