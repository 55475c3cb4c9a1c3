"""The matrix of fault against detector."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from ibtestbed.analysis.summary import FaultSummary, Summary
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
    trials = [trial for trial in summary.trials if trial.valid]
    kinds: dict[str, list[FaultSummary]] = {}
    for fault in (fault for trial in trials for fault in trial.faults if fault.verified and fault.kind != "drain"):
        kinds.setdefault(fault.kind, []).append(fault)
    rows = {
        kind: [
            *(_cell([fault.detected_s.get(detector) for fault in faults]) for detector in DETECTORS),
            _cell([fault.named_s for fault in faults]),
        ]
        for kind, faults in kinds.items()
    }
    unexposed = Counter(
        kind for kind, faults in kinds.items() for fault in faults if fault.cables and not fault.exposed
    )
    false_alarms = [sum(trial.false_alarms.get(detector, 0) for trial in trials) for detector in DETECTORS]
    wrong = sum(not each.is_right for trial in trials for each in trial.detections if each.detector != "job")
    return Matrix(rows, unexposed, [*false_alarms, wrong])


def _cell(times_s: list[float | None]) -> Cell:
    found = [each for each in times_s if each is not None]
    fresh = list(filter(None, found))  # An alarm that an earlier fault had raised says nothing of speed.
    return Cell(len(found), len(times_s) - len(found), show_seconds(median(fresh)) if fresh else "")
