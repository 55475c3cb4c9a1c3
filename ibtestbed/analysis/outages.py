"""Sets the outages that a job met against its queue pairs' retry budget."""

from collections.abc import Sequence

from ibtestbed.analysis.summary import RetryLine, TrialSummary
from ibtestbed.analysis.timeline import FaultHistory, Timeline
from ibtestbed.campaign.plan import PlannedFault
from ibtestbed.fabric.topology import Cable, Topology


def outage_s(timeline: Timeline, topology: Topology) -> float | None:
    """The longest that a fault silenced a cable of the job's own, which nothing can be routed around."""
    own = {topology.cable_at.get(topology.job_port(host)) for host in timeline.trial.job.nodes}
    met = (
        each for each in timeline.faults if each.is_under_job and "effective" in each.phases_s and _silences(each.plan)
    )
    return max(
        (_silence_s(timeline, each, cable) for each in met for cable in each.cables if cable in own), default=None
    )


def _silence_s(timeline: Timeline, fault: FaultHistory, cable: Cable) -> float:
    """Until the last reading at which the link was not yet Active again.

    A fault is undone early once its job is dead. It counts as it would have been: its planned time, and the link's own.
    """
    plan, started_s = fault.plan, fault.phases_s["started"]
    spells = [each for each in timeline.downs_s.get(cable, ()) if each[0] <= fault.undone_s and each[1] >= started_s]
    if plan.flap_s:
        return max([min(plan.duration_s, plan.flap_s[0]), *(last_s - first_s for first_s, last_s in spells)])
    undo_began_s = min(fault.last_moment_s, timeline.exited_s)
    return plan.duration_s + max([0.0, *(last_s - undo_began_s for _, last_s in spells)])


def _silences(fault: PlannedFault) -> bool:
    if fault.kind in ("blackhole", "packet_loss", "corruption"):
        return bool(fault.parameters["rate"] == 1)
    if fault.kind == "pkey_revoke":  # A key that the user chose may be of a partition that the job is not in.
        return fault.parameters.get("pkey") is None
    return fault.kind in ("link_down", "link_flap", "switch_down", "partition", "hca_reset")


def with_outages(trials: Sequence[TrialSummary]) -> list[TrialSummary]:
    """Those whose fate lay with the retry budget."""
    return [
        trial
        for trial in trials
        if trial.is_timed and trial.outage_s and trial.transport.get("retry_budget_s") is not None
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
