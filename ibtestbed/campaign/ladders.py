"""Turns a ``{search: [LOW, HIGH]}`` into the ladder of values that it may try."""

import math
from typing import Annotated, Any

from pydantic import Field, ValidationError

from ibtestbed import units
from ibtestbed.schema import Location, MistakeError, Section

_MOST_RUNGS = 300
_EVERY_WHOLE = 32  # Up to this, no whole number is passed over: ib_timeout is an exponent.
_ABOVE_ZERO = 0.01  # Of HIGH: the first rung after a LOW of 0.


class Range(Section):
    search: Annotated[tuple[str, ...], Field(min_length=2, max_length=2)]
    within: Annotated[units.Share, Field(ge=0.01)] = 0.1
    trials: Annotated[int, Field(ge=3, le=100)] = 11  # With its baseline, a dozen.

    @classmethod
    def read(cls, value: object, place: Location) -> "Range":
        try:
            return cls.model_validate(value)
        except ValidationError:
            message = "a search is {search: [LOW, HIGH]}, and may have 'within', from 1%, and 'trials', from 3 to 100"
            raise MistakeError(message, *place) from None

    def rungs(self, low: Any, high: Any, place: Location) -> list[str]:
        """As they would be typed, in HIGH's unit. ``low`` and ``high`` are what the two ends were read as."""
        if not all(type(end) in (int, float) for end in (low, high)):
            raise MistakeError(f"{place[-1]!r} is not one number, so it cannot be searched; use a sweep", *place)
        if low >= high:
            raise MistakeError("a search is {search: [LOW, HIGH]}, with the lower value first", *place)
        typed_high, unit = units.split(self.search[1], "2s")
        start = low or high * _ABOVE_ZERO
        steps = math.ceil(math.log(high / start) / math.log1p(self.within - 0.001))  # The rest is for rounding.
        if steps > _MOST_RUNGS:
            raise MistakeError(f"this range has over {_MOST_RUNGS} steps; narrow it, or raise 'within'", *place)
        if isinstance(high, int):
            between = []
            while (low := low + 1 if low < _EVERY_WHOLE else max(low + 1, int(low * (1 + self.within)))) < high:
                between.append(str(low))
        else:
            values = (start * (high / start) ** (step / steps) for step in range(steps))
            between = [f"{value / high * float(typed_high):.4g}{unit}" for value in values if value > low]
        return [self.search[0], *between, self.search[1]]
