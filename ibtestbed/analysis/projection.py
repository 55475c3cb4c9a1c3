"""Projects what each protection would cost to the user's cluster. It is a model."""

import math
from collections.abc import Iterable, Sequence
from statistics import median

from scipy.special import lambertw

from ibtestbed.analysis.costs import HOUR_S, Figures, priced
from ibtestbed.analysis.summary import Projected, Projection, TrialSummary
from ibtestbed.campaign.plan import BASELINE

_YEAR_S, _MONTH_S = 365.25 * 86400, 30 * 86400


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
    hours = {name: share * nodes * _MONTH_S / HOUR_S for name, share in shares.items()}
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
            Projected(protection=name, share=share, node_hours=hours[name], **priced(hours[name], figures))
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


def _median(values: Iterable[float | None]) -> float | None:
    return median(known) if (known := [each for each in values if each is not None]) else None
