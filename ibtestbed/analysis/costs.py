"""Sets the protections side by side, and prices them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ibtestbed.analysis import statistics
from ibtestbed.analysis.summary import ProtectionCost, Saving, TrialSummary, grouped
from ibtestbed.campaign.plan import Plan, Trial

HOUR_S = 3600

Figures = Mapping[str, Any]  # The campaign's `cost`.


@dataclass(frozen=True)
class _Bill:
    """What it took to get a trial's work done."""

    finish_s: float
    lost_s: float  # Beyond its baseline's time.
    to_accuracy_s: float | None


def side_by_side(trials: Sequence[TrialSummary], plan: Plan) -> list[ProtectionCost]:
    """A row for each scenario and point: what it cost to finish the job. None where there is nothing to compare."""
    if not plan.cost and all(trial.protection == "none" for trial in trials):
        return []
    bills, rows = _bills(trials, plan), []
    for title, own in grouped(trial for trial in trials if trial.valid and not trial.search).items():
        billed = [bills[trial.id] for trial in own if trial.id in bills]
        finish_s, times = _mean(bill.finish_s for bill in billed), [bill.to_accuracy_s for bill in billed]
        node_hours = None if finish_s is None else len(own[0].workload["nodes"]) * finish_s / HOUR_S
        rows.append(
            ProtectionCost(
                title=title,
                protection=own[0].protection,
                trials=len(own),
                finished=sum(each.finished for each in own),
                time_to_accuracy_s=None if None in times else _mean(times),
                lost_steps=fmean(each.lost_steps if each.finished else each.lost_steps + each.steps for each in own),
                time_lost_s=_mean(bill.lost_s for bill in billed),
                time_to_finish_s=finish_s,
                node_hours=node_hours,
                **priced(node_hours, plan.cost),
            )
        )
    return rows


def savings(trials: Sequence[TrialSummary], plan: Plan) -> list[Saving]:
    """Each protected trial is paired with the unprotected one that had the same job, faults and seed."""
    bills = _bills(trials, plan)
    faulted = [trial for trial in trials if trial.valid and trial.faults and not trial.search]
    planned = {trial.id: trial for trial in plan.trials}

    def recipe(trial: TrialSummary) -> str:
        own = planned[trial.id]
        return repr([replace(own.job, protection={}), own.workload_seed, [fault.text for fault in own.faults]])

    bare = {recipe(trial): trial for trial in faulted if trial.protection == "none"}
    found = []
    for title, own in grouped(trial for trial in faulted if trial.protection != "none").items():
        pairs = [(bare[recipe(trial)], trial) for trial in own if recipe(trial) in bare]
        saved = [
            bills[one.id].lost_s - bills[other.id].lost_s for one, other in pairs if {one.id, other.id} <= bills.keys()
        ]
        test = statistics.paired(saved, 0.01) if saved else None
        if pairs:
            found.append(
                Saving(
                    title=title,
                    protection=own[0].protection,
                    unprotected_title=pairs[0][0].title,
                    rescued=sum(with_it.finished and not without.finished for without, with_it in pairs),
                    repeats=len(saved),
                    estimate=test.mean if test else None,
                    low=test.low if test else None,
                    high=test.high if test else None,
                )
            )
    return found


def priced(node_hours: float | None, figures: Figures) -> dict[str, Any]:
    watts, price = figures.get("node_power"), figures.get("node_hour_price")
    return {
        "energy_kwh": None if watts is None or node_hours is None else node_hours * watts / 1000,
        "money": None if price is None or node_hours is None else node_hours * price,
    }


def _bills(trials: Sequence[TrialSummary], plan: Plan) -> dict[str, _Bill]:
    """By trial, for those whose timings can be used, and whose baselines finished."""
    timed, planned = {each.id: each for each in trials if each.is_timed}, {each.id: each for each in plan.trials}
    return {
        trial.id: _bill(trial, baseline, planned[trial.id])
        for trial in timed.values()
        if (baseline := timed.get(trial.baseline_id)) and baseline.finished
    }


def _bill(trial: TrialSummary, baseline: TrialSummary, planned: Trial) -> _Bill:
    if trial.met_nothing:
        return _Bill(baseline.duration_s, 0.0, baseline.time_to_accuracy_s)
    if trial.finished:
        return _Bill(trial.duration_s, max(0.0, trial.duration_s - baseline.duration_s), trial.time_to_accuracy_s)
    # A dead job is run again from its start, as soon as the faults that it met would have ended.
    ends_s = [
        (fault.planned_s or 0.0) + own.duration_s
        for fault, own in zip(trial.faults, planned.faults, strict=True)
        if fault.verified and not fault.met_nothing
    ]
    lost_s = max([trial.duration_s, *ends_s]) + baseline.start_up_s
    to_accuracy_s = None if baseline.time_to_accuracy_s is None else lost_s + baseline.time_to_accuracy_s
    return _Bill(lost_s + baseline.duration_s, lost_s, to_accuracy_s)


def _mean(values: Iterable[float | None]) -> float | None:
    return fmean(known) if (known := [each for each in values if each is not None]) else None
