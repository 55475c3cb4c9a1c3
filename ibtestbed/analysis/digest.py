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
    gap: str  # What its record lacks.
    drawn: str = ""


def digest(timeline: Timeline, baseline: Timeline | None, topology: Topology, draw: Draw | None = None) -> Digest:
    is_sound = baseline and baseline.progress.completed and not baseline.events_damage
    summary = summarise_trial(timeline, baseline if is_sound else None, topology)
    effective = (fault for fault in timeline.faults if "effective" in fault.phases_s)
    changed = [after for fault in effective for _, after in changed_paths(timeline, topology, fault).values()]
    own, stall_at_s = timeline.progress, None
    if own.completed and len(own.finished_s):
        stall_at_s = float((own.finished_s - own.step_times_s)[own.step_times_s.argmax()])
    return Digest(
        trial=timeline.trial,
        summary=summary,
        result=Result.of(timeline) if timeline.trial.is_baseline and is_sound else None,
        was_rerouted=bool(changed) and None not in changed,
        was_cut_off=None in changed,
        longest_stall_at_s=stall_at_s,
        gap=_gap(timeline),
        drawn=draw(summary, timeline, baseline, topology) if draw else "",
    )


def _gap(timeline: Timeline) -> str:
    if timeline.events_damage:
        return f"{timeline.events_damage}, so that trial is left out."
    if timeline.ended is None or timeline.ended.ending == "interrupted":
        return f"Trial {timeline.trial.id} did not reach its end."
    if timeline.counters_damage:
        return f"{timeline.counters_damage}, so what that trial's cables carried and counted is not fully known."
    return ""
