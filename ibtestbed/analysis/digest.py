"""Keeps of a trial only what the whole run's analysis needs."""

from collections.abc import Callable
from dataclasses import dataclass

from ibtestbed.analysis.exposure import changed_paths
from ibtestbed.analysis.integrity import Result
from ibtestbed.analysis.measures import summarise_trial
from ibtestbed.analysis.summary import TrialSummary
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.campaign.plan import Trial
from ibtestbed.fabric.topology import Topology

# Makes a trial's part of a report from its summary, its timeline and its baseline's.
Draw = Callable[[TrialSummary, Timeline, Timeline | None, Topology], str]


@dataclass(frozen=True)
class Digest:
    trial: Trial
    summary: TrialSummary
    result: Result | None  # Of a baseline that completed.
    was_rerouted: bool
    was_cut_off: bool
    longest_stall_at_s: float | None
    drawn: str = ""


def digest(timeline: Timeline, baseline: Timeline | None, topology: Topology, draw: Draw | None = None) -> Digest:
    summary = summarise_trial(timeline, baseline if baseline and baseline.progress.completed else None, topology)
    effective = (fault for fault in timeline.faults if "effective" in fault.phases_s)
    changed = [after for fault in effective for _, after in changed_paths(timeline, topology, fault).values()]
    own, stall_at_s = timeline.progress, None
    if own.completed and len(own.finished_s):
        stall_at_s = float((own.finished_s - own.step_times_s)[own.step_times_s.argmax()])
    return Digest(
        trial=timeline.trial,
        summary=summary,
        result=Result.of(timeline) if timeline.trial.is_baseline and own.completed else None,
        was_rerouted=bool(changed) and None not in changed,
        was_cut_off=None in changed,
        longest_stall_at_s=stall_at_s,
        drawn=draw(summary, timeline, baseline, topology) if draw else "",
    )
