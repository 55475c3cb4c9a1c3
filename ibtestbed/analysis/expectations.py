"""Judges a trial by its scenario's ``expect``."""

from operator import attrgetter

from ibtestbed.analysis.summary import Check, TrialSummary
from ibtestbed.campaign.expect import TIMINGS, Expectation
from ibtestbed.units import show_seconds

_OF_BASELINE = {"integrity", "recovery_s", "recovery_after_revert_s", "recovery_status"}


def check(expectation: Expectation, trial: TrialSummary, baseline: TrialSummary | None) -> Check:
    if why := _why_not_judged(expectation, trial, baseline):
        return not_judged(expectation, trial.scenario, trial.id, why)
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
    if passed and expectation.measure == "stall_s" and expectation.test == "max" and not trial.finished:
        passed, text = False, f"the job died at {show_seconds(trial.duration_s)}; expected a stall_s of {demand}"
    return Check(trial.scenario, trial.id, expectation.measure, passed, text)


def not_judged(expectation: Expectation, scenario: str, trial_id: str, why: str) -> Check:
    return Check(scenario, trial_id, expectation.measure, False, f"{expectation.measure} is not judged: {why}", False)


def _why_not_judged(expectation: Expectation, trial: TrialSummary, baseline: TrialSummary | None) -> str:
    if expectation.measure in TIMINGS and trial.disturbed:
        return "the trial was disturbed"
    if expectation.measure == "exposed" and trial.exposed is None:
        return "the trial's counters are lacking"
    if baseline is None and (expectation.relative or expectation.measure in _OF_BASELINE):
        return "its baseline has no result"
    return ""


def _show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "null" if value is None else str(value).lower()
