"""When a fault comes, and how often."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from ibtestbed.schema import MistakeError, Section
from ibtestbed.units import Seconds

MAX_FAULTS = 500  # In one trial.


def _lasts(seconds: float) -> float:
    if not seconds:
        raise ValueError("it must be more than 0s")
    return seconds


Span = Annotated[Seconds, AfterValidator(_lasts)]


class Timing(Section):
    at: Seconds | None = None
    at_step: Annotated[int, Field(ge=1)] | None = None
    duration: Span
    every: Span | None = None
    mean_interval: Span | None = None
    count: Annotated[int, Field(ge=1, le=MAX_FAULTS)] | None = None
    until: Seconds | None = None

    @model_validator(mode="after")
    def _is_one_schedule(self) -> Self:
        for one, other in [("at", "at_step"), ("every", "mean_interval")]:
            if {one, other} <= self.model_fields_set:
                raise MistakeError(f"give either {one!r} or {other!r}", other)
        if self.at is None and self.at_step is None and not self.mean_interval:
            raise MistakeError("missing key 'at', or 'at_step'")
        limit = next((key for key in ("count", "until") if key in self.model_fields_set), None)
        interval = next((key for key in ("every", "mean_interval") if key in self.model_fields_set), None)
        if limit and not interval:
            raise MistakeError(f"{limit!r} needs 'every' or 'mean_interval'", limit)
        if interval and not limit:
            raise MistakeError(f"{interval!r} needs 'count' or 'until'", interval)
        if self.until is not None and self.until <= (self.at or 0):
            raise MistakeError("'until' must be later than 'at'", "until")
        return self

    @property
    def expected_count(self) -> int:
        interval = self.every or self.mean_interval
        if not interval or self.until is None:
            return self.count or 1
        return math.ceil(min((self.until - (self.at or 0)) / interval - 1e-9, self.count or math.inf))

    def starts_s(self, seed: str) -> list[float]:
        """From the first finished step, or from `at_step`."""
        early = itertools.takewhile(lambda at_s: self.until is None or at_s < self.until, self._arrivals_s(seed))
        return list(itertools.islice(early, self.count or 2 * MAX_FAULTS))

    def _arrivals_s(self, seed: str) -> Iterator[float]:
        at_s, draws = self.at or 0.0, random.Random(seed)
        while self.mean_interval:
            # Of Python's draws, only random() is promised to stay the same from release to release.
            at_s -= self.mean_interval * math.log(1 - draws.random())
            yield round(at_s, 6)
        yield at_s
        while self.every:
            yield round(at_s := at_s + self.every, 9)
