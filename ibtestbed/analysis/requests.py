"""A service's requests: when each fell due, and whether it was answered, in time, and rightly."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ibtestbed.analysis.summary import Latency, RequestSummary, TierSummary
from ibtestbed.analysis.work import Floats
from ibtestbed.jobs.base import Load
from ibtestbed.records import RequestEnded, TierScored

DueTimes = Mapping[int, float]  # When each request fell due, by its number, on the run's clock.


class Requests:
    """Its arrays have an entry for each request that fell due, in the order of those times."""

    def __init__(
        self,
        due: DueTimes,
        reports: Mapping[int, RequestEnded],
        load: Load,
        *,
        is_judged: bool,
    ) -> None:
        """With ``is_judged``, an answer says whether it was right. With no rate, the mean is worked out."""
        self.numbers = sorted(due, key=due.__getitem__)
        self.due: Floats = np.array([due[number] for number in self.numbers])
        span_s = float(self.due[-1] - self.due[0])
        self.rate_per_s = load.rate_per_s or ((len(due) - 1) / span_s if span_s else 0.0)
        self.deadline_s, self.is_judged = load.deadline_s, is_judged
        self.answers = {number: each for number, each in reports.items() if each.latency_s is not None}
        self._retried = sum(each.tries > 1 for each in reports.values())
        answers = [self.answers.get(number) for number in self.numbers]
        self.latency_s: Floats = np.array([each.latency_s if each else np.inf for each in answers], dtype=float)
        self.is_right: NDArray[np.bool_] = np.array([bool(each and each.right) for each in answers])
        self.is_wrong: NDArray[np.bool_] = np.array([bool(each and each.right is False) for each in answers])
        self.is_lost = np.isinf(self.latency_s)
        self.is_timely: NDArray[np.bool_] = self.latency_s <= self.deadline_s
        has_fallen_back = np.array([bool(each and each.tier != load.best_tier) for each in answers])
        self.is_well: NDArray[np.bool_] = self.is_timely & ~has_fallen_back
        order = np.argsort(self.due + self.latency_s)[: len(self.answers)]
        self.finished: Floats = (self.due + self.latency_s)[order]
        self.samples: Floats = self.is_timely[order][1:].astype(float)

    @property
    def accuracy(self) -> float | None:
        """The share of the answers that were right, however late they came."""
        judged = int(self.is_right.sum() + self.is_wrong.sum())
        return 1 - float(self.is_wrong.sum()) / judged if judged else None

    @property
    def timely_accuracy(self) -> float | None:
        """The share of the due requests that were answered rightly by their deadline."""
        return float((self.is_right & self.is_timely).mean()) if self.is_judged else None

    def tokens_per_sample(self) -> float | None:
        """The mean length of the timely answers of a model that writes."""
        written = (each for each in self.answers.values() if each.first_token_s is not None)
        counts = [_tokens(each) for each in written if (each.latency_s or 0.0) <= self.deadline_s]
        return float(np.mean(counts)) if any(counts) else None

    def summary(self, capacity_per_s: float | None, tiers: Sequence[TierScored]) -> RequestSummary:
        written = [each for each in self.answers.values() if each.first_token_s is not None]
        firsts = np.array([each.first_token_s for each in written] + [np.inf] * int(self.is_lost.sum()))
        longer = (each for each in written if _tokens(each) > 1)
        gaps = [((each.latency_s or 0) - (each.first_token_s or 0)) / (_tokens(each) - 1) for each in longer]
        taken = Counter(each.tier for each in self.answers.values() if each.tier)
        accuracies = {each.tier: each.tier_accuracy for each in tiers}  # A job that died has told none.
        return RequestSummary(
            due=len(self.due),
            timely=int(self.is_timely.sum()),
            late=int((~self.is_timely & ~self.is_lost).sum()),
            lost=int(self.is_lost.sum()),
            wrong=int(self.is_wrong.sum()),
            retried=self._retried,
            rate_per_s=self.rate_per_s,
            capacity_per_s=capacity_per_s,
            deadline_s=self.deadline_s,
            first_token_s=percentiles(firsts) if written else None,
            between_tokens_s=percentiles(np.array(gaps)) if gaps else None,
            tiers=[TierSummary(name, taken[name], accuracies.get(name)) for name in {**accuracies, **taken}],
        )


def _tokens(answer: RequestEnded) -> int:
    return len(answer.answer or ()) if answer.tokens is None else answer.tokens


def by_number(reports: Sequence[RequestEnded]) -> dict[int, RequestEnded]:
    """Each request's last report, from the lowest rank that told of it."""
    return {each.request: each for each in sorted(reports, key=lambda each: -each.rank)}


def steadily_due(reports: Mapping[int, RequestEnded], count: int, rate_per_s: float, launched: float) -> DueTimes:
    """The due times of the testbed's own load. A report is read a little late, so the earliest estimate is the best."""
    answered = ((number, each.t - each.latency_s) for number, each in reports.items() if each.latency_s is not None)
    start = min((due - (number - 1) / rate_per_s for number, due in answered), default=launched)
    return {place + 1: start + place / rate_per_s for place in range(count)}


def due_as_reported(
    reports: Mapping[int, RequestEnded], baseline: Requests | None, has_died: bool, launched: float
) -> DueTimes:
    """The due times of a program that makes its own requests.

    Those that it told of were due, and those of its baseline that it passed over. If it died, so were as many more as
    its baseline had. One with no answer is placed in time by its neighbours.
    """
    untold = sorted(set(baseline.numbers if baseline else ()) - reports.keys())
    if not has_died:
        last = max(reports, default=0)
        untold = [number for number in untold if number < last]
    lacking = max(0, len(baseline.numbers) - len(reports)) if baseline else 0
    numbers = sorted([*reports, *untold[:lacking]])
    answered = ((place, reports.get(number)) for place, number in enumerate(numbers))
    known = {place: each.t - each.latency_s for place, each in answered if each and each.latency_s is not None}
    places = np.array(list(known or [0]))
    times = np.array(list(known.values()) or [min((each.t for each in reports.values()), default=launched)])
    if baseline and baseline.rate_per_s:
        interval_s = 1 / baseline.rate_per_s
    else:
        interval_s = float(np.ptp(times) / max(1, np.ptp(places)))
    every = np.arange(len(numbers))
    beyond = every - np.clip(every, places[0], places[-1])
    return dict(zip(numbers, (np.interp(every, places, times) + beyond * interval_s).tolist(), strict=True))


def percentiles(times_s: Floats) -> Latency:
    """The median, the 99th percentile and the greatest. One that falls on an unanswered request is None."""
    found = np.percentile(times_s, [50, 99, 100], method="inverted_cdf")
    return Latency(*(float(each) if np.isfinite(each) else None for each in found))
