"""The matrix of fault against detector."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from ibtestbed.analysis.summary import FaultSummary, Summary, TrialSummary
from ibtestbed.units import show_seconds

DETECTORS = {
    "ports": "Port states",
    "errors": "Error counters",
    "traffic": "Traffic counters",
    "manager": "Subnet manager",
    "job": "Job's timings",
}


@dataclass(frozen=True)
class Cell:
    found: int
    missed: int
    median: str


@dataclass(frozen=True)
class Matrix:
    rows: dict[str, list[Cell]]  # By kind of fault: each detector's, and then that of the name.
    unexposed: Counter[str]
    false_alarms: list[int]  # Each detector's, and then the findings with a wrong name or place.


def matrix(summary: Summary) -> Matrix:
    trials = [trial for trial in summary.trials if trial.valid and not trial.counters_gap]
    kinds: dict[str, list[tuple[TrialSummary, FaultSummary]]] = {}
    for trial in trials:
        for fault in (fault for fault in trial.faults if fault.verified and fault.kind != "drain"):
            kinds.setdefault(fault.kind, []).append((trial, fault))
    rows = {
        kind: [
            *(_of_detector(detector, own) for detector in DETECTORS),
            _cell([(trial, fault.named_s) for trial, fault in own]),
        ]
        for kind, own in kinds.items()
    }
    unexposed = Counter(
        kind for kind, own in kinds.items() for _, fault in own if fault.cables and fault.exposed is False
    )
    false_alarms = [
        sum(trial.false_alarms.get(detector, 0) for trial in trials if detector != "job" or trial.is_timed)
        for detector in DETECTORS
    ]
    wrong = sum(not each.is_right for trial in trials for each in trial.detections if each.detector != "job")
    return Matrix(rows, unexposed, [*false_alarms, wrong])


def _of_detector(detector: str, faults: list[tuple[TrialSummary, FaultSummary]]) -> Cell:
    """The job's timings can neither find nor miss a fault that met nothing, and show nothing when they are spoilt."""
    if detector == "job":
        faults = [(trial, fault) for trial, fault in faults if trial.is_timed and not fault.met_nothing]
    return _cell([(trial, fault.detected_s.get(detector)) for trial, fault in faults])


def _cell(times_s: list[tuple[TrialSummary, float | None]]) -> Cell:
    found = sum(time_s is not None for _, time_s in times_s)
    # An alarm that an earlier fault had raised says nothing of speed.
    fresh = [time_s for trial, time_s in times_s if time_s and trial.is_timed]
    return Cell(found, len(times_s) - found, show_seconds(median(fresh)) if fresh else "")
