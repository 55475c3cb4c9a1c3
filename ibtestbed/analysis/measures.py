"""Sets each trial against its baseline."""

from dataclasses import asdict

import numpy as np

from ibtestbed.analysis import progress
from ibtestbed.analysis.exposure import is_exposed, stayed
from ibtestbed.analysis.integrity import Result, integrity
from ibtestbed.analysis.outages import outage_s
from ibtestbed.analysis.requests import ranked
from ibtestbed.analysis.summary import FaultSummary, Latency, Recovery, TrialSummary
from ibtestbed.analysis.timeline import FaultHistory, Timeline
from ibtestbed.analysis.verdicts import Verdicts
from ibtestbed.fabric.topology import Topology

_TARGET_SHARE = 0.95  # Of the baseline's final accuracy.


def summarise_trial(timeline: Timeline, baseline: Timeline | None, topology: Topology) -> TrialSummary:
    trial, own = timeline.trial, timeline.progress
    reference = baseline.progress if baseline and baseline.progress.is_known else None
    is_known = own.is_known and (baseline is None or baseline.progress.is_known)
    recoveries = [_recovery(timeline, fault, reference) for fault in timeline.faults]
    verdicts = Verdicts(timeline.cases, timeline.faults, timeline.origin)
    faults = [
        _summarise_fault(fault, recovery, is_exposed(timeline, topology, fault), verdicts)
        for fault, recovery in zip(timeline.faults, recoveries, strict=True)
    ]
    invalid_reason, failure, requests = _invalid_reason(timeline, topology), timeline.failure, timeline.requests
    target = trial.job.settings.get("target_accuracy") or _default_target(baseline)
    availability = progress.availability(own, reference) if reference and is_known else None
    return TrialSummary(
        id=trial.id,
        scenario=trial.scenario,
        params=trial.params,
        point=trial.point,
        repeat=trial.repeat,
        attempt=timeline.attempt,
        baseline_id=trial.baseline_id,
        relayed=[str(cable) for each in trial.machinery for cable in sorted(each.cables)],
        workload={"name": trial.job.workload, "nodes": list(trial.job.nodes), **trial.job.settings},
        transport=timeline.transport,
        workload_seed=trial.workload_seed,
        fault_seed=trial.fault_seed,
        cpu_pressure=timeline.ended.cpu_pressure if timeline.ended else None,
        valid=invalid_reason is None,
        invalid_reason=invalid_reason,
        exposed=any(fault.exposed for fault in faults),
        outcome=timeline.outcome,
        cause=failure.cause if failure else None,
        cause_rank=failure.rank if failure else None,
        cause_text=failure.text if failure else None,
        stacks=timeline.stacks,
        integrity=integrity(Result.of(timeline), Result.of(baseline) if baseline else None),
        accuracy=_accuracy(timeline),
        held_out_loss=timeline.steps.held_out_losses(0).final if own.completed else None,
        target_accuracy=target,
        time_to_accuracy_s=timeline.steps.accuracies(timeline.origin).first_reaching_s(target) if target else None,
        weights_sha256=timeline.weights[0].weights_sha256 if own.completed and timeline.weights else None,
        latency_s=_latency(timeline),
        throughput_per_s=progress.throughput_per_s(own, reference) if is_known else None,
        availability=float(requests.is_timely.mean()) if requests else availability,
        stall_s=progress.stall_s(own, reference) if is_known else None,
        steps=len(requests.answers) if requests else int(timeline.steps.numbers.max(initial=0)),
        duration_s=own.end_s,
        restarts=timeline.restarts,
        lost_steps=timeline.steps.redone if timeline.restarts else 0,
        protection=trial.job.protection_name,
        checkpoint_s=float(np.median(timeline.checkpoints_s)) if timeline.checkpoints_s else None,
        failovers=timeline.failovers.count,
        no_path_s=timeline.failovers.without_path(),
        retransmission_timeouts=timeline.ended.retransmission_timeouts if timeline.ended else None,
        ranks=timeline.steps.rank_times,
        requests=requests.summary() if requests else None,
        collectives=timeline.steps.collectives(),
        faults=faults,
        detections=verdicts.detections(),
        false_alarms=verdicts.false_alarms(),
        recovery_at_least_s=_recovery_at_least_s(timeline, faults, reference),
        outage_s=outage_s(timeline, topology),
        search=trial.search,
        **asdict(_worst(recoveries, own.completed)),
    )


def _accuracy(timeline: Timeline) -> float | None:
    if not timeline.progress.completed:
        return None
    if timeline.requests:
        return timeline.requests.accuracy
    final = timeline.steps.accuracies(0).final
    return timeline.steps.share_right() if final is None else final


def _default_target(baseline: Timeline | None) -> float | None:
    final = baseline.steps.accuracies(0).final if baseline else None
    return final and _TARGET_SHARE * final


def _latency(timeline: Timeline) -> Latency:
    if timeline.requests:
        return ranked(timeline.requests.latency_s)
    if not len(gaps_s := timeline.progress.step_times_s):
        return Latency(None, None, None)
    return Latency(*np.percentile(gaps_s / timeline.steps.strides, [50, 99, 100]).tolist())


def _invalid_reason(timeline: Timeline, topology: Topology) -> str | None:
    if timeline.ended is None or timeline.ended.ending == "interrupted":
        return "the run was interrupted"
    if timeline.ended.ending == "broken":
        return f"the testbed failed: {timeline.ended.reason}"
    if timeline.transport["fallback"]:
        return str(timeline.transport["fallback"])
    for fault in timeline.faults:
        if fault.phases_s.keys() - {"skipped"} and not _is_verified(fault):
            return f"{fault.plan.kind} on {fault.plan.target} was not verified: {fault.detail or 'no read-back'}"
        if fault.plan.kind == "drain" and _is_verified(fault) and (cable := stayed(timeline, topology, fault)):
            return f"the drain of {fault.plan.target} was not verified: the job's traffic stayed on {cable}"
    if timeline.faults and not any(map(_is_verified, timeline.faults)):
        return "the job ended before any fault was due; make it longer, or give the fault an earlier `at`"
    return None


def _is_verified(fault: FaultHistory) -> bool:
    return {"effective", "reverted"} <= fault.phases_s.keys() and "ineffective" not in fault.phases_s


def _summarise_fault(fault: FaultHistory, recovery: Recovery, exposed: bool, verdicts: Verdicts) -> FaultSummary:
    return FaultSummary(
        kind=fault.plan.kind,
        target=fault.plan.target,
        parameters=fault.plan.parameters,
        cables=[str(cable) for cable in fault.cables],
        mechanism=fault.mechanism,
        emulated=fault.emulated,
        planned_s=fault.planned_s,
        started_s=fault.phases_s.get("started"),
        effective_s=fault.phases_s.get("effective"),
        reverted_s=fault.phases_s.get("reverted"),
        verified=_is_verified(fault),
        exposed=exposed,
        cycles=fault.cycles,
        detected_s=verdicts.detected_s(fault),
        named_s=verdicts.named_s(fault),
        **asdict(recovery),
    )


def _recovery(timeline: Timeline, fault: FaultHistory, baseline: progress.Progress | None) -> Recovery:
    started_s = fault.phases_s.get("started")
    if started_s is None or baseline is None:
        return Recovery()
    recovery_s = progress.RecoveryRule.of(baseline).recovery_s(timeline.progress, started_s)
    # A job that died did not get over its last fault, however well it ran at first.
    is_last = all(other.phases_s.get("started", 0) <= started_s for other in timeline.faults)
    if recovery_s is None or (is_last and not timeline.progress.completed):
        return Recovery(recovery_status="censored")
    reverted_s = fault.phases_s.get("reverted")
    return Recovery(
        recovery_s=recovery_s,
        recovery_after_revert_s=None if reverted_s is None else max(0.0, started_s + recovery_s - reverted_s),
        recovery_status="recovered" if recovery_s else "unaffected",
    )


def _recovery_at_least_s(
    timeline: Timeline, faults: list[FaultSummary], baseline: progress.Progress | None
) -> float | None:
    """For a job that lived, its last windows may have been the first healthy ones."""
    starts_s = [fault.started_s or 0.0 for fault in faults if fault.recovery_status == "censored"]
    if not baseline or not starts_s:
        return None
    own = timeline.progress
    end_s = (
        own.end_s - progress.RecoveryRule.of(baseline).span_s if own.completed else progress.horizon_s(own, baseline)
    )
    return max(0.0, end_s - min(starts_s), *(fault.recovery_s or 0.0 for fault in faults))


def _worst(recoveries: list[Recovery], completed: bool) -> Recovery:
    known = [each for each in recoveries if each.recovery_status]
    if not completed or any(each.recovery_status == "censored" for each in known):
        return Recovery(recovery_status="censored")
    if recoveries and not known:
        return Recovery()
    recovery_s = max((each.recovery_s or 0.0 for each in known), default=0.0)
    return Recovery(
        recovery_s=recovery_s,
        recovery_after_revert_s=max((each.recovery_after_revert_s or 0.0 for each in known), default=0.0),
        recovery_status="recovered" if recovery_s else "unaffected",
    )
