"""Sets the outages that a job met against its queue pairs' retry budget."""

from collections.abc import Sequence
from math import inf

from ibtestbed.analysis.summary import RetryLine, TrialSummary
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.campaign.plan import PlannedFault
from ibtestbed.fabric.topology import Topology


def outage_s(timeline: Timeline, topology: Topology) -> float | None:
    """The longest that a fault was to silence a cable of the job's own, which nothing can be routed around."""
    own = {topology.cable_at.get(topology.job_port(host)) for host in timeline.trial.job.nodes}
    met = (each.plan for each in timeline.faults if "effective" in each.phases_s and not own.isdisjoint(each.cables))
    return max((min(f.duration_s, f.flap_s[0] if f.flap_s else inf) for f in met if _silences(f)), default=None)


def _silences(fault: PlannedFault) -> bool:
    if fault.kind == "blackhole":
        return bool(fault.parameters["rate"] == 1)
    return fault.kind in ("link_down", "link_flap", "switch_down", "partition", "pkey_revoke")


def with_outages(trials: Sequence[TrialSummary]) -> list[TrialSummary]:
    """Those whose fate lay with the retry budget."""
    return [
        trial
        for trial in trials
        if trial.valid and trial.outage_s and trial.transport.get("retry_budget_s") is not None
        if "failover" not in trial.protection and trial.cause in (None, "retries_exceeded") and trial.outcome != "hung"
    ]


def retry_lines(trials: Sequence[TrialSummary]) -> list[RetryLine]:
    settings: dict[tuple[float, int, int], list[TrialSummary]] = {}
    for trial in with_outages(trials):
        own = trial.transport
        settings.setdefault((own["retry_budget_s"], own["ib_timeout"], own["retry_count"]), []).append(trial)
    return [
        RetryLine(
            ib_timeout=timeout,
            retry_count=count,
            budget_s=budget_s,
            longest_survived_s=max((each.outage_s or 0 for each in own if not each.cause), default=None),
            shortest_fatal_s=min((each.outage_s or 0 for each in own if each.cause), default=None),
        )
        for (budget_s, timeout, count), own in sorted(settings.items())
    ]
