"""What a job's own timings say. They show that something is wrong, and not what or where."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from ibtestbed.diagnosis.cases import Case
from ibtestbed.diagnosis.findings import Finding

_LEAST_STEPS = 10
_WINDOW_S, _WINDOW_STEPS = 1.0, 10
_SLOW = 0.5


def slowdowns(finished: Sequence[float], end: float) -> Iterator[Case]:
    """Each spell in which a window held under half the steps, or requests, that the job's own start promised."""
    if len(finished) <= _LEAST_STEPS:
        return
    first = [t for place, t in enumerate(finished) if place <= _LEAST_STEPS or t <= finished[0] + _WINDOW_S]
    usual_s = max(median(after - before for before, after in pairwise(first)), 1e-3)
    window_s = max(_WINDOW_S, _WINDOW_STEPS * usual_s)
    least, case = int(_SLOW * window_s / usual_s), None
    # So few have come if the one that is `least` back has left the window before the next one finishes.
    for place in range(len(first) - 1, len(finished)):
        following = finished[place + 1] if place + 1 < len(finished) else end
        if place >= least - 1 and (due := finished[place - least + 1] + window_s) < following:
            if case and due <= case.last + window_s:
                case.last = following
                continue
            evidence = f"under {least} finished in {window_s:.3g} s, where the job began at one in {usual_s:.3g} s"
            yield (case := Case(Finding("job_slow", (), evidence, frozenset()), max(due, finished[place]), following))
