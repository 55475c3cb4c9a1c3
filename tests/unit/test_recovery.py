"""Recovery is resolved to a step, and means that the job stayed well. The baseline's steps take 0.1 s."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import madeup
from tests.madeup import cut

near = pytest.approx


def measure(step_times, baseline=None, duration=3.0):
    plan = madeup.plan(madeup.FAULT.replace("3s", f"{duration}s"), steps=len(step_times) + 1)
    healthy = madeup.record(plan.trials[0], baseline or [0.1] * len(step_times))
    made = madeup.record(plan.trials[1], step_times, [cut(duration=min(duration, sum(step_times) - 1.9))])
    return madeup.summary(plan, healthy, made).trials[1]


@given(st.floats(0.35, 8))
def test_it_is_the_end_of_the_stall_however_short_that_is(stall_s):
    assert measure([0.1] * 20 + [stall_s] + [0.1] * 40).recovery_s == near(stall_s)


def test_a_stall_no_longer_than_the_baselines_own_is_no_harm():
    baseline = [0.02] * 300 + [0.056] + [0.02] * 99
    assert measure([0.02] * 100 + [0.048, 0.04, 0.04] + [0.02] * 297, baseline).recovery_status == "unaffected"


def test_a_machine_that_drifts_after_the_undo_does_not_prolong_it():
    assert measure([0.1] * 20 + [3.3] + [0.115] * 150 + [0.5] + [0.1] * 28).recovery_s == near(3.3)


@pytest.mark.parametrize("duration", [3, 30], ids=["after-the-undo", "under-the-fault"])
def test_a_relapse_is_counted(duration):
    times = [0.1] * 20 + [3] + [0.1] * 50 + [2] * 10 + [0.1] * 119
    assert measure(times, duration=duration).recovery_s == near(28)


def test_a_job_that_stays_slow_after_the_undo_has_not_recovered():
    trial = measure([0.1] * 20 + [3] + [0.15] * 100)
    assert (trial.recovery_status, trial.recovery_at_least_s) == ("censored", near(18))


def test_under_a_fault_that_never_lifts_one_more_lull_is_no_recovery():
    times = [0.1] * 20 + [2] + [0.1] * 50 + [2]
    assert measure(times + [0.1] * 30, duration=600).recovery_status == "censored"
    assert measure(times + [0.1] * 80, duration=600).recovery_s == near(9)


def test_a_step_that_is_long_in_every_run_is_not_the_faults():
    baseline = ([0.1] * 24 + [2.0]) * 4
    assert measure(baseline, baseline).recovery_status == "unaffected"
    assert measure([*baseline[:20], 5.0, *baseline[21:]], baseline).recovery_s == near(5)
