"""The requests of a job that serves. The plan says how many were due, so those that it never spoke of are lost."""

from collections.abc import Sequence

import numpy as np

from ibtestbed.analysis.progress import Floats
from ibtestbed.analysis.summary import Latency, RequestSummary
from ibtestbed.campaign.plan import Job
from ibtestbed.store.records import RequestEnded


class Requests:
    def __init__(
        self, job: Job, reports: Sequence[RequestEnded], launched: float, capacity_per_s: float | None
    ) -> None:
        self.deadline_s: float = job.settings["deadline"]
        self.ended = len(reports)
        self.answers = {each.request: each for each in reports if each.latency_s is not None}
        self._job = job
        self._capacity_per_s = capacity_per_s
        self._retried = sum(each.tries > 1 for each in reports)
        offsets = np.arange(job.steps or 0) / job.settings["rate"]
        self.latency_s: Floats = np.full(len(offsets), np.inf)
        self.is_wrong = np.zeros(len(offsets), dtype=bool)
        for number, each in self.answers.items():
            self.latency_s[number - 1], self.is_wrong[number - 1] = each.latency_s, not each.right
        # A report is read a little after it is written, so the earliest estimate is the best.
        starts = (each.t - self.latency_s[number - 1] - offsets[number - 1] for number, each in self.answers.items())
        self.due: Floats = min(starts, default=launched) + offsets
        self.is_lost = np.isinf(self.latency_s)
        self.is_timely = self.latency_s <= self.deadline_s
        order = np.argsort(self.due + self.latency_s)[: len(self.answers)]
        self.finished: Floats = (self.due + self.latency_s)[order]
        self.samples: Floats = self.is_timely[order][1:].astype(float)

    @property
    def accuracy(self) -> float | None:
        return 1 - float(self.is_wrong.sum()) / len(self.answers) if self.answers else None

    def summary(self) -> RequestSummary:
        written = [each for each in self.answers.values() if each.first_token_s is not None]
        firsts = np.full(len(self.due), np.inf)
        firsts[: len(written)] = [each.first_token_s for each in written]
        gaps = [((each.latency_s or 0) - (each.first_token_s or 0)) / (len(each.answer or ()) - 1) for each in written]
        return RequestSummary(
            due=len(self.due),
            timely=int(self.is_timely.sum()),
            late=int((~self.is_timely & ~self.is_lost).sum()),
            lost=int(self.is_lost.sum()),
            wrong=int(self.is_wrong.sum()),
            retried=self._retried,
            rate_per_s=self._job.settings["rate"],
            capacity_per_s=self._capacity_per_s,
            deadline_s=self.deadline_s,
            first_token_s=ranked(firsts) if written else None,
            between_tokens_s=ranked(np.array(gaps)) if written else None,
        )


def ranked(times_s: Floats) -> Latency:
    """A percentile that falls on an unanswered request is null."""
    found = np.percentile(times_s, [50, 99, 100], method="inverted_cdf")
    return Latency(*(float(each) if np.isfinite(each) else None for each in found))
