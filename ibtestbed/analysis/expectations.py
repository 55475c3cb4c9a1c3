"""Judges a trial by its scenario's ``expect``."""

from operator import attrgetter

from ibtestbed.analysis.summary import Check, TrialSummary
from ibtestbed.campaign.expect import Expectation


def check(expectation: Expectation, trial: TrialSummary, baseline: TrialSummary | None) -> Check:
    measure = attrgetter(expectation.measure)
    value, wanted = measure(trial), expectation.value
    if expectation.test == "is":
        passed, demand = value == wanted, _show(wanted)
    else:
        scale = (measure(baseline) if baseline else None) if expectation.relative else 1.0
        limit = None if scale is None else float(wanted) * scale
        # Null fails a bound: a job that never recovered did not recover within it.
        known = value is not None and limit is not None
        passed = known and (value >= limit if expectation.test == "min" else value <= limit)
        demand = f"{'at least' if expectation.test == 'min' else 'at most'} {_show(limit)}"
        if expectation.relative:
            demand += f" ({_show(wanted)}x the baseline)"
    text = f"{expectation.measure} is {_show(value)}; expected {demand}"
    return Check(trial.scenario, trial.id, expectation.measure, passed, text)


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "null" if value is None else str(value).lower()
