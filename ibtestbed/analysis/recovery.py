"""When a job was well again after a fault, and stayed so.

Each step is allowed a little more than its usual time, and a service a small share of late requests. The running sum
of what goes over that allowance is how far the job has fallen behind. It has recovered where that sum peaks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf

import numpy as np
from numpy.typing import NDArray

from ibtestbed.analysis.requests import Requests
from ibtestbed.analysis.summary import Recovery
from ibtestbed.analysis.timeline import FaultHistory, Timeline
from ibtestbed.analysis.work import SLOW_STEP, Floats, Progress, horizon_s

# A step's allowance, as a multiple of its usual time.
_LEAST_MARGIN, _MARGIN_AFTER_UNDO, _WIDEST_MARGIN = 1 / 0.9, 4 / 3, 2.0
_SLOWEST_START = 1.5  # The usual pace is at most so many times the baseline's.
_BLOCK_S, _BLOCK_STEPS = 0.5, 10
_LEAST_LAG_S = 0.25
_LONG_STEP = 1.5  # A stall takes at least so many times the baseline's longest step.
_LEAST_LATE_SHARE, _MOST_LATE_SHARE = 0.1, 0.5
_UNDO_REACH_S = 0.5  # The fabric may still be changing back.
_LEAST_TAIL_S, _LEAST_TAIL_STEPS = 0.5, 3

UNAFFECTED = Recovery(recovery_s=0.0, recovery_after_revert_s=0.0, recovery_status="unaffected")


@dataclass(frozen=True)
class _Stretch:
    """The steps, or the requests, from a fault's start on."""

    begins_s: Floats
    ends_s: Floats
    excess: Floats  # How far each one went over its allowance.
    is_stall: NDArray[np.bool_]  # A stall is harm by itself, whatever came before it.
    tolerance: float  # A healthy job may fall so far behind.


class _ByPace:
    def __init__(self, own: Progress, baseline: Progress, first_fault_s: float) -> None:
        self._own = own
        healthy_s = baseline.step_times_s
        mean_s = float(healthy_s.mean())
        block = max(_BLOCK_STEPS, ceil(_BLOCK_S / mean_s))
        paces_s = [np.median(each) for each in np.array_split(healthy_s, max(1, len(healthy_s) // block))]
        self._margin = float(np.clip(np.percentile(paces_s, 95) / mean_s, _LEAST_MARGIN, _WIDEST_MARGIN))
        self._tolerance_s = max(_LEAST_LAG_S, 2 * _worst_lag(healthy_s - self._margin * mean_s))
        self._stall_s = max(_LONG_STEP * float(healthy_s.max()), SLOW_STEP * mean_s)
        # What was slow before any fault is not a fault's doing.
        before_s = own.step_times_s[own.finished_s <= first_fault_s]
        start_pace_s = float(np.median(before_s)) if len(before_s) >= _LEAST_TAIL_STEPS else mean_s
        self._usual_s = np.full(len(own.finished_s), np.clip(start_pace_s, mean_s, _SLOWEST_START * mean_s))
        # Nor is a step that is long in the baseline too, such as an epoch's last.
        shared = min(len(healthy_s), len(self._usual_s))
        self._usual_s[:shared] = np.maximum(self._usual_s[:shared], healthy_s[:shared])

    def stretch(self, start_s: float, undone_s: float, until_s: float) -> _Stretch:
        begins_s = self._own.finished_s - self._own.step_times_s
        chosen = (self._own.finished_s > start_s) & (begins_s < until_s)
        begins_s, ends_s = begins_s[chosen], np.minimum(self._own.finished_s[chosen], until_s)
        times_s, usual_s, in_place = ends_s - begins_s, self._usual_s[chosen], begins_s < undone_s
        # A machine's pace drifts. So after the undo, the line is drawn midway between the usual pace and the harmed.
        harm = times_s[in_place].sum() / usual_s[in_place].sum() if in_place.any() else 1.0
        later_margin = max(self._margin, min((1 + harm) / 2, _MARGIN_AFTER_UNDO))
        excess_s = times_s - usual_s * np.where(in_place, self._margin, later_margin)
        return _Stretch(begins_s, ends_s, excess_s, times_s > self._stall_s, self._tolerance_s)


class _ByDeadline:
    def __init__(self, own: Requests, baseline: Requests, origin: float) -> None:
        self._own = own
        self._due_s = own.due - origin
        was_late = (~baseline.is_well).astype(np.float64)
        self._allowed = float(np.clip(2 * was_late.mean(), _LEAST_LATE_SHARE, _MOST_LATE_SHARE))
        self._tolerance = _worst_lag(was_late - self._allowed)

    def stretch(self, start_s: float, undone_s: float, until_s: float) -> _Stretch:
        """The requests whose deadlines fall after the fault's start. Each stands for the time until the next is due."""
        last_chance_s = self._due_s + self._own.deadline_s
        chosen = (last_chance_s > start_s) & (last_chance_s <= until_s)
        next_due_s = np.append(self._due_s[1:], self._due_s[-1])
        ends_s = np.where(next_due_s > start_s, next_due_s, last_chance_s)
        excess = (~self._own.is_well[chosen]).astype(np.float64) - self._allowed
        return _Stretch(self._due_s[chosen], ends_s[chosen], excess, np.zeros(len(excess), bool), self._tolerance)


def _worst_lag(excess: Floats) -> float:
    """The greatest sum of any run of consecutive excesses."""
    lag = np.append(0.0, np.cumsum(excess))
    return float((lag - np.minimum.accumulate(lag)).max())


def recoveries(timeline: Timeline, baseline: Timeline, met: Sequence[FaultHistory]) -> dict[FaultHistory, Recovery]:
    """The recovery from each of the faults that ``met`` the job. A fault answers for the job until the next starts."""
    if not met:
        return {}
    own, starts_s = timeline.progress, sorted(fault.phases_s["started"] for fault in met)
    judge: _ByDeadline | _ByPace
    if timeline.requests and baseline.requests:
        judge = _ByDeadline(timeline.requests, baseline.requests, timeline.origin)
    else:
        judge = _ByPace(own, baseline.progress, starts_s[0])

    def recovery(fault: FaultHistory) -> Recovery:
        start_s = fault.phases_s["started"]
        found = Recovery()
        # A job that is not well by the next fault is followed through that one too.
        for until_s in [*(each for each in starts_s if each > start_s + _LEAST_TAIL_S), inf]:
            if until_s == inf and not own.completed:
                least_s = max(0.0, horizon_s(own, baseline.progress) - start_s)
                return Recovery(recovery_status="censored", recovery_at_least_s=least_s)
            undone_s = max(each.undone_s for each in met if each.phases_s["started"] < until_s)
            stretch = judge.stretch(start_s, undone_s, until_s)
            found = _recovery_in(stretch, fault, undone_s)
            is_seen = found.recovery_status in ("unaffected", "recovered")
            if is_seen and (own.completed or stretch.ends_s[-1] >= until_s - 2 * _LEAST_TAIL_S):
                break
        return found

    return {fault: recovery(fault) for fault in met}


def _recovery_in(stretch: _Stretch, fault: FaultHistory, undone_s: float) -> Recovery:
    if not len(stretch.excess):
        return Recovery()
    if (last := _last_harmed(stretch, undone_s)) is None:
        return UNAFFECTED
    well_s, end_s = float(stretch.ends_s[last]), float(stretch.ends_s[-1])
    recovery_s = max(0.0, well_s - fault.phases_s["started"])
    # Under a fault that never lifted, a lull no longer than an earlier one is no recovery.
    least_tail_s = max(_LEAST_TAIL_S, _longest_lull_s(stretch, last) if undone_s >= end_s else 0.0)
    if len(stretch.excess) - 1 - last < _LEAST_TAIL_STEPS or end_s - well_s < least_tail_s:
        return Recovery(recovery_status="censored", recovery_at_least_s=recovery_s)
    reverted_s = fault.phases_s.get("reverted")
    after_s = None if reverted_s is None else max(0.0, well_s - reverted_s)
    return Recovery(recovery_s=recovery_s, recovery_after_revert_s=after_s, recovery_status="recovered")


def _last_harmed(stretch: _Stretch, undone_s: float) -> int | None:
    """The place of the harm's last step. What began with the fault in place counts, after however long a lull."""
    in_reach = int(np.searchsorted(stretch.begins_s, undone_s + _UNDO_REACH_S))
    lag = np.append(0.0, np.cumsum(stretch.excess))
    near = lag[: in_reach + 1]
    lag_to_come = (np.maximum.accumulate(near[::-1])[::-1] - near)[:-1]
    onsets = np.flatnonzero((lag_to_come > stretch.tolerance + 1e-9) | stretch.is_stall[:in_reach])
    return int(onsets[-1] + lag[onsets[-1] + 1 :].argmax()) if len(onsets) else None


def _longest_lull_s(stretch: _Stretch, last: int) -> float:
    lag = np.cumsum(stretch.excess[: last + 1])
    is_harmed = (lag >= np.maximum.accumulate(np.maximum(lag, 0.0))) | stretch.is_stall[: last + 1]
    harmed = np.append(np.flatnonzero(is_harmed), last)
    return float((stretch.begins_s[harmed[1:]] - stretch.ends_s[harmed[:-1]]).max(initial=0.0))


def worst(of_faults: Sequence[Recovery], completed: bool) -> Recovery:
    """A whole trial's recovery, which is the worst of its faults'."""
    known = [each for each in of_faults if each.recovery_status]
    if not completed or any(each.recovery_status == "censored" for each in known):
        least_s = max((each.recovery_at_least_s or each.recovery_s or 0.0 for each in known), default=None)
        return Recovery(recovery_status="censored", recovery_at_least_s=least_s)
    if of_faults and not known:
        return Recovery()
    if all(each.recovery_status == "unaffected" for each in known):
        return UNAFFECTED
    return Recovery(
        recovery_s=max(each.recovery_s or 0.0 for each in known),
        recovery_after_revert_s=max(each.recovery_after_revert_s or 0.0 for each in known),
        recovery_status="recovered",
    )
