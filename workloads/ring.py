"""An all-reduce around a ring. It cuts and adds in Gloo's order, so that its sums are Gloo's to the last bit."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

_SEGMENT_BYTES = 1 << 20


def _up(number: int, unit: int) -> int:
    return -(-number // unit)


def all_reduce(numbers: Tensor, rank: int, ranks: int, shift: Callable[[Tensor, int], Tensor]) -> None:
    """Sums a flat tensor in place. ``shift`` sends to the rank before, and takes so many numbers from the one after."""
    each = _up(max(_up(numbers.nbytes, _SEGMENT_BYTES), 2 * ranks), ranks)
    length = each * _up(len(numbers), each * ranks)

    def chunk(ahead: int) -> Tensor:
        start = (rank + ahead) % ranks * length
        return numbers[start : start + length]

    for turn in range(1, ranks):
        chunk(turn + 1).add_(shift(chunk(turn), len(chunk(turn + 1))))
    for turn in range(ranks - 1):
        chunk(turn + 1).copy_(shift(chunk(turn), len(chunk(turn + 1))))
