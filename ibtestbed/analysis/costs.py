"""Sets the protections side by side, prices them, and projects them to the user's cluster."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from scipy.special import lambertw

from ibtestbed.analysis import statistics
from ibtestbed.analysis.summary import Projected, Projection, ProtectionCost, Saving, TrialSummary, grouped
from ibtestbed.campaign.plan import BASELINE, Plan

_HOUR_S, _YEAR_S, _MONTH_S = 3600, 365.25 * 86400, 30 * 86400

Figures = Mapping[str, Any]  # The campaign's `cost`.


def side_by_side(trials: Sequence[TrialSummary], figures: Figures) -> list[ProtectionCost]:
    """A row for each scenario and point, as the mean of its valid trials. None where there is nothing to compare."""
    if not figures and all(trial.protection == "none" for trial in trials):
        return []
    by_id = {trial.id: trial for trial in trials if trial.valid}
    rows = []
    for title, own in grouped(trial for trial in by_id.values() if not trial.search).items():
        node_hours = fmean(len(each.workload["nodes"]) * each.duration_s for each in own) / _HOUR_S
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
                **_priced(node_hours, figures),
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


def project(trials: Sequence[TrialSummary], figures: Figures) -> Projection | None:
    """Failures come at random, and each stops the whole job. Only what the run measured, or the user gave, is used."""
    if "cluster_nodes" not in figures:
        return None
    valid = [trial for trial in trials if trial.valid]
    nodes = figures["cluster_nodes"]
    between_s = _YEAR_S / nodes / figures["failures_per_node_year"]
    save_s = figures.get("checkpoint_time") or _median(trial.checkpoint_s for trial in valid)
    restart_s = figures.get("restart_time", _median(map(_restart_s, valid)))
    stall_s, slowing = _median(map(_failover_s, valid)), _failover_slowing(valid)
    shares: dict[str, float] = {}
    interval_s = best_interval_s(save_s, between_s) if save_s else None
    if save_s and interval_s and restart_s is not None:
        shares["checkpoint"] = checkpoint_loss(interval_s, save_s, restart_s, between_s)
    if stall_s is not None:
        shares["failover"] = 1 - math.exp(-stall_s / between_s) / (1 + (slowing or 0.0))
    hours = {name: share * nodes * _MONTH_S / _HOUR_S for name, share in shares.items()}
    return Projection(
        cluster_nodes=nodes,
        between_failures_s=between_s,
        checkpoint_s=save_s,
        best_interval_s=interval_s,
        restart_s=restart_s,
        failover_s=stall_s,
        failover_slowing=slowing,
        given=[key for key in ("checkpoint_time", "restart_time") if key in figures],
        lost_in_30_days=[
            Projected(protection=name, share=share, node_hours=hours[name], **_priced(hours[name], figures))
            for name, share in shares.items()
        ],
    )


def checkpoint_loss(interval_s: float, save_s: float, restart_s: float, between_s: float) -> float:
    """The share of the time that makes no new progress, where failures may also hit a restart or a save."""
    span = (interval_s + save_s) / between_s
    return 1 - interval_s / between_s * math.exp(-restart_s / between_s - span) / -math.expm1(-span)


def best_interval_s(save_s: float, between_s: float) -> float:
    """That which makes ``checkpoint_loss`` least. Where failures are rare, it is Young's square root."""
    if save_s < 1e-8 * between_s:
        return math.sqrt(2 * save_s * between_s)
    return between_s * (1 + float(lambertw(-math.exp(-1 - save_s / between_s)).real))


def _priced(node_hours: float, figures: Figures) -> dict[str, Any]:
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


def _restart_s(trial: TrialSummary) -> float | None:
    """From a failure until the job steps again, without the steps that it then does over."""
    if trial.outcome != "restarted" or trial.stall_s is None:
        return None
    return max(0.0, trial.stall_s - trial.lost_steps / trial.restarts * (trial.latency_s.p50 or 0.0))


def _failover_s(trial: TrialSummary) -> float | None:
    return trial.stall_s if trial.failovers and trial.outcome == "completed" and not trial.no_path_s else None


def _failover_slowing(trials: Sequence[TrialSummary]) -> float | None:
    """Of a job with no fault, beside the same with no protection."""
    times: dict[str, dict[str, float]] = {}
    for trial in trials:
        if trial.scenario == BASELINE and trial.finished:
            alike = repr([trial.workload, trial.workload_seed, trial.relayed])
            times.setdefault(alike, {})[trial.protection] = trial.duration_s
    ratio = _median(own["failover"] / own["none"] for own in times.values() if own.get("none") and "failover" in own)
    return ratio and max(0.0, ratio - 1)


def _mean(values: Iterable[float | None]) -> float | None:
    return fmean(known) if (known := [each for each in values if each is not None]) else None


def _median(values: Iterable[float | None]) -> float | None:
    return median(known) if (known := [each for each in values if each is not None]) else None
