"""Reads the progress of the user's own program from its lines and progress bars, and numbers its steps to rise."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ibtestbed.jobs.output import RESTART_SIGN, START_SIGN, Output, Report
from ibtestbed.records import StepFinished

_OWN_KEYS = {"step", "samples", "loss", "accuracy", "weights_sha256", "checkpoint_s"}
COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_LARGEST_COUNT = 2**53
_FINEST_S, _FEW_REPORTS = 1e-3, 20
_EPOCH = re.compile(r"epoch\W{0,4}(\d{1,9})", re.IGNORECASE)
# As in ` 3/4 [00:01<00:00, 8.3it/s]`, or with no total ` 3it [00:01, 8.3it/s]`. Its first frame has `?` for a rate.
TQDM = re.compile(r"(?<![\w.])(\d{1,15})(?:/(\d{1,15})|[^\d\[/]{1,20}) \[[\d:]+(?:<[\d:?]+)?, +(\?)?")
_OUT_OF = re.compile(r"\s*(?:(?:/|of )\s*(\d{1,15})|%)")  # What follows the count of any bar.
_FRACTION = re.compile(r"(?<!\d)\d+ ?/ ?\d+")
PICTURE = re.compile(r"\d{1,3}%")  # Where a bar's description ends.


class CommandOutput(Output):
    """Reads the user's program by their patterns, or with none by its lines of JSON."""

    logs_reports = True

    def __init__(self, rank: int, patterns: Mapping[str, str], samples_per_step: int) -> None:
        super().__init__(rank)
        self._samples_per_step = samples_per_step
        self._patterns = {key: re.compile(text) for key, text in patterns.items()}
        self._counter = counter = self._patterns.get("step", self._patterns.get("loss"))  # What finds a step's line.
        self._has_numbers = not counter or ("step" in self._patterns and counter.groups > 0)
        self._numbering = Numbering()
        self._unclaimed: dict[str, Any] = {}  # These were on lines of their own, and wait for the next step.
        self._heading: str | None = None
        self._frame: object = None  # What the last frame showed of the job's progress.
        self._was_restarted = False

    def shows_step(self, frame: str) -> bool:
        return bool(self._counter.search(COLOURS.sub("", frame)) if self._counter else super()._values(frame))

    def thinned(self, reports: list[Report]) -> list[Report]:
        """Keep about one step a millisecond of a rush, and those on both sides of a pause or a restart."""
        if len(reports) <= _FEW_REPORTS:
            return reports
        kept = reports[:1]
        for report, following in pairwise(reports[1:]):
            last = kept[-1]
            is_between = (
                type(last) is StepFinished
                and type(report) is StepFinished
                and type(following) is StepFinished
                and last.step < report.step < following.step
            )
            if not (is_between and following.t - last.t < _FINEST_S):
                kept.append(report)
        return [*kept, reports[-1]]

    def _values(self, line: str) -> dict[str, Any]:
        # An old worker may finish one more step between the two signs.
        if RESTART_SIGN in line or (self._was_restarted and START_SIGN in line):
            self._was_restarted = self._numbering.has_restarted = True
            self._heading, self._unclaimed = None, {}
        line = COLOURS.sub("", line)
        values = self._matched(line) if self._patterns else super()._values(line)
        if "step" not in values and "epoch" in line.lower() and _EPOCH.search(line):
            self._heading = line[:200]
        return {key: value for key, value in values.items() if key in _OWN_KEYS and value is not None}

    def _matched(self, line: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, pattern in self._patterns.items():
            if found := pattern.search(line):
                values[key] = found[1] if pattern.groups else 0
                if key == "accuracy" and line[found.end(1) :].lstrip().startswith("%"):
                    values[key] = f"{found[1]}%"
        if "step" not in self._patterns and number_in(values.get("loss")) is not None:
            values["step"] = 0
        return values

    def _interpret(self, values: dict[str, Any], line: str, is_frame: bool) -> dict[str, Any]:
        read = ((key, value if key == "weights_sha256" else number_in(value)) for key, value in values.items())
        values = {key: value for key, value in read if value is not None}
        if 1 < values.get("accuracy", 0) <= 100:
            values["accuracy"] /= 100
        loss = values.get("loss")
        for key in ("samples", "loss"):
            if key in values:
                self._unclaimed[key] = values.pop(key)
        printed = values.pop("step", None)
        if printed is None or not abs(printed) < _LARGEST_COUNT:
            return values
        if (step := self._count(int(printed), loss, COLOURS.sub("", line), is_frame)) is None:
            return values
        own, self._unclaimed = self._unclaimed, {}
        if not 0 <= own.get("samples", -1) < _LARGEST_COUNT:
            own["samples"] = self._samples_per_step
        return values | own | {"step": step, "samples": round(own["samples"])}

    def _count(self, printed: int, loss: float | None, line: str, is_frame: bool) -> int | None:
        """The step whose end the line shows. A bar that opens, or is only drawn again, shows none."""
        tqdm = TQDM.search(line) if " [" in line else None
        found = self._counter.search(line) if self._counter else None
        if not self._has_numbers:
            if not tqdm:
                return self._count_line(line, is_frame)
            if found and "]" in line[tqdm.end() : found.start()]:  # A line of the program's own, after the bar.
                return self._count_line(line, is_frame=False)
            printed, found = int(tqdm[1]), tqdm
        epoch = _EPOCH.search(line)
        prefix = PICTURE.split(line[: found.start(1)])[0].strip()[:200] if found else None
        clues = Clues(int(epoch[1]) if epoch else None, loss, prefix, self._heading)
        if found and tqdm:
            # The pattern may find a number of the program's own, in the bar's description.
            is_count = found.span(1) == tqdm.span(1) or line.startswith("%|", found.end(1))
            opens, total = is_count and (printed == 0 or bool(tqdm[3])), tqdm[2]
        elif found and is_frame and (out_of := _OUT_OF.match(line, found.end(1))):
            opens, total = printed == 0 and loss is None, out_of[1]
        else:
            opens, total = False, None
        if opens:
            self._numbering.open_bar(printed, int(total) if total else None, clues)
            return None
        return self._numbering.count(printed, clues)

    def _count_line(self, line: str, is_frame: bool) -> int | None:
        """Count a line as a step, for a program that prints no step number."""
        before, self._frame = self._frame, (_FRACTION.findall(line) or line.strip()) if is_frame else None
        if is_frame and self._frame == before:
            return None
        self._numbering.has_restarted = False
        return self._numbering.count((self._numbering.printed or 0) + 1, Clues())


def number_in(value: object) -> float | None:
    """A pattern such as ``\\S+`` may take in the comma or the full stop after it."""
    if type(value) is float or (type(value) is int and abs(value) < _LARGEST_COUNT):
        return float(value)
    text = str(value).strip().rstrip(".,;:|])")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
        text = text.replace(",", "")
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


class Clues(NamedTuple):
    """What was printed with a step, and may tell one epoch from another. The surest comes first."""

    epoch: int | None = None  # As the step's own line names it.
    loss: float | None = None  # A seeded program has the same loss at the same step.
    prefix: str | None = None  # The text before the step's number.
    heading: str | None = None  # The last line before it that named an epoch.


@dataclass(slots=True)
class _Epoch:
    clues: Clues  # These came with its first number.
    offset: int  # A step's count, less its printed number.
    highest: int


class Numbering:
    """Turns the step numbers that a program prints into a count from the start of its work.

    A number that falls begins the next epoch. After a restart, it is a step that is being done again.
    """

    def __init__(self) -> None:
        self.printed: int | None = None
        self.has_restarted = False
        self._stride = 1
        self._total: int | None = None
        self._named_epoch: int | None = None
        self._epochs: list[_Epoch] = []

    def count(self, printed: int, clues: Clues) -> int | None:
        """The step that has ended, or None if the number is only printed again."""
        if printed == self.printed and not self.has_restarted:
            return None
        if self.printed is None:
            self._epochs.append(_Epoch(clues, max(1, printed) - printed, printed))
        elif self.has_restarted and not self._is_new_epoch(printed, clues):
            self._rewind(printed, clues)
        elif printed > self.printed:
            self._stride = printed - self.printed
        else:
            self._epochs.append(_Epoch(clues, self._step + self._stride - printed, printed))
        self._move_to(printed, clues)
        return max(1, self._step)

    def open_bar(self, printed: int, total: int | None, clues: Clues) -> None:
        """A progress bar shows where it starts from, before any of its steps has ended."""
        if self.printed is None:
            self._epochs.append(_Epoch(clues, 0, printed))
        elif self.has_restarted and not self._is_new_epoch(printed, clues):
            self._rewind(printed, clues)
        elif printed < self.printed:
            # A quick bar skips numbers, and one that is wiped when it is full may never show its last.
            unseen = (self._total or 0) - self.printed
            is_skipped = self._stride > 1 and 0 < unseen <= 2 * self._stride
            self._epochs.append(_Epoch(clues, self._step + (unseen if is_skipped else 0) - printed, printed))
        self._total = total
        self._move_to(printed, clues)

    @property
    def _step(self) -> int:
        return self._epochs[-1].offset + (self.printed or 0)

    def _move_to(self, printed: int, clues: Clues) -> None:
        self.printed, self._named_epoch, self.has_restarted = printed, clues.epoch, False
        self._epochs[-1].highest = max(self._epochs[-1].highest, printed)

    def _is_new_epoch(self, printed: int, clues: Clues) -> bool:
        """Whether the program resumed at an epoch that it had not begun."""
        if clues.epoch is None or self._named_epoch is None:
            return False
        return clues.epoch > self._named_epoch and printed <= (self.printed or 0)

    def _rewind(self, printed: int, clues: Clues) -> None:
        """Go back to the latest epoch that had this number, of those that fit the clues."""
        fitting = [number for number, epoch in enumerate(self._epochs) if printed <= epoch.highest + self._stride]
        for kind, clue in enumerate(clues):
            if clue is not None:
                fitting = [each for each in fitting if self._epochs[each].clues[kind] == clue] or fitting
        if fitting:
            del self._epochs[fitting[-1] + 1 :]
