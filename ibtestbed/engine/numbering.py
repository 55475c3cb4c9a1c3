"""Turns the step numbers that a user's program prints into a count from the start of its work."""

from dataclasses import dataclass
from typing import NamedTuple


class Clues(NamedTuple):
    """What was printed with a step, and may tell one epoch from another. The surest comes first."""

    epoch: int | None = None  # As the step's own line names it.
    loss: float | None = None  # A seeded program has the same loss at the same step.
    prefix: str | None = None  # The text before the step's number.
    heading: str | None = None  # The last line before it that named an epoch.


@dataclass(slots=True)
class _Epoch:
    clues: Clues  # Of its first number.
    offset: int  # A step's count, less its printed number.
    highest: int


class Numbering:
    """A number that falls begins the next epoch. After a restart, it is a step that is being done again."""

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
