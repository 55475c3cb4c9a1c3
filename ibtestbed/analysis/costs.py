"""Sets the protections side by side, and prices them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ibtestbed.analysis import statistics
from ibtestbed.analysis.summary import ProtectionCost, Saving, TrialSummary, grouped
from ibtestbed.campaign.plan import Plan

HOUR_S = 3600

Figures = Mapping[str, Any]  # The campaign's `cost`.


def side_by_side(trials: Sequence[TrialSummary], figures: Figures) -> list[ProtectionCost]:
    """A row for each scenario and point, as the mean of its valid trials. None where there is nothing to compare."""
    if not figures and all(trial.protection == "none" for trial in trials):
        return []
    by_id = {trial.id: trial for trial in trials if trial.valid}
    rows = []
    for title, own in grouped(trial for trial in by_id.values() if not trial.search).items():
        node_hours = fmean(len(each.workload["nodes"]) * each.duration_s for each in own) / HOUR_S
        times = [each.time_to_accuracy_s for each in own]
        rows.append(
            ProtectionCost(
                title=title,
                protection=own[0].protection,
                trials=len(own),
                finished=sum(each.finished for each in own),
                time_to_accuracy_s=None if None in times else _mean(times),
                lost_steps=fmean(each.lost_steps if each.finished else each.steps for each in own),
                time_lost_s=_mean(_time_lost_s(each, by_id.get(each.baseline_id)) for each in own),
                node_hours=node_hours,
                **priced(node_hours, figures),
            )
        )
    return rows


def savings(trials: Sequence[TrialSummary], plan: Plan) -> list[Saving]:
    """Each protected trial is paired with the unprotected one that had the same job, faults and seed."""
    by_id = {trial.id: trial for trial in trials if trial.valid}
    faulted = [trial for trial in by_id.values() if trial.faults and not trial.search]

    planned = {trial.id: trial for trial in plan.trials}

    def recipe(trial: TrialSummary) -> str:
        own = planned[trial.id]
        return repr([replace(own.job, protection={}), own.workload_seed, [fault.text for fault in own.faults]])

    bare = {recipe(trial): trial for trial in faulted if trial.protection == "none"}
    found = []
    for title, own in grouped(trial for trial in faulted if trial.protection != "none").items():
        pairs = [(bare[recipe(trial)], trial) for trial in own if recipe(trial) in bare]
        losses = [[_time_lost_s(each, by_id.get(each.baseline_id)) for each in pair] for pair in pairs]
        if saved := [without - with_it for without, with_it in losses if without is not None and with_it is not None]:
            test = statistics.paired(saved, 0.01)
            found.append(
                Saving(
                    title=title,
                    protection=own[0].protection,
                    unprotected_title=pairs[0][0].title,
                    rescued=sum(with_it.finished and not without.finished for without, with_it in pairs),
                    repeats=len(saved),
                    estimate=test.mean,
                    low=test.low,
                    high=test.high,
                )
            )
    return found


def priced(node_hours: float, figures: Figures) -> dict[str, Any]:
    watts, price = figures.get("node_power"), figures.get("node_hour_price")
    return {
        "energy_kwh": None if watts is None else node_hours * watts / 1000,
        "money": None if price is None else node_hours * price,
    }


def _time_lost_s(trial: TrialSummary, baseline: TrialSummary | None) -> float | None:
    """A job that did not finish has nothing to show for its time."""
    if not trial.finished:
        return trial.duration_s
    return max(0.0, trial.duration_s - baseline.duration_s) if baseline else None


def _mean(values: Iterable[float | None]) -> float | None:
    return fmean(known) if (known := [each for each in values if each is not None]) else None
