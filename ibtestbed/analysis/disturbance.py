"""Whether load that was not the run's own spoilt a trial's timings."""

from collections.abc import Sequence

import numpy as np

from ibtestbed.analysis.progress import Floats
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.store.records import LoadMeasured

# Of the cores that the run wanted: over the whole job, and in any one burst.
_MOST_TAKEN, _MOST_TAKEN_IN_A_BURST = 0.25, 0.6
_BURST_S = 2.0


def cores_taken(load: LoadMeasured, ranks: int) -> float:
    """The run wants a core for each rank, and one for the testbed. Other programs are welcome to the rest."""
    spare = max(0, load.cores - ranks - 1)
    return max(0.0, load.foreign_cores - spare)


def is_crowded(load: LoadMeasured, ranks: int) -> bool:
    return cores_taken(load, ranks) >= _MOST_TAKEN


def foreign_cores(timeline: Timeline) -> float | None:
    """How many cores other programs used while the job ran, on average. None if that was not measured."""
    if not timeline.loads or (end_s := timeline.progress.end_s) <= 0:
        return None
    return float(_means(timeline, [load.foreign_cores for load in timeline.loads], np.zeros(1), end_s)[0])


def disturbance(timeline: Timeline) -> str | None:
    """What spoilt them, if anything did. Only the time that the measures cover counts."""
    if (used := foreign_cores(timeline)) is None:
        return None
    if timeline.failure and timeline.failure.cause == "error" and not len(timeline.progress.finished_s):
        return None  # It could not start, so it has no timings.
    loads, end_s = timeline.loads, timeline.progress.end_s
    taken = [cores_taken(load, len(timeline.trial.job.nodes)) for load in loads]
    of_all = f"of the machine's {loads[0].cores} cores"
    if _means(timeline, taken, np.zeros(1), end_s)[0] >= _MOST_TAKEN:
        return f"other programs used {used:.1f} {of_all} while the job ran"
    starts_s = np.arange(0.0, end_s - _BURST_S, _BURST_S / 8)
    if (bursts := _means(timeline, taken, starts_s, _BURST_S)).max(initial=0.0) >= _MOST_TAKEN_IN_A_BURST:
        worst = int(bursts.argmax())
        used = _means(timeline, [load.foreign_cores for load in loads], starts_s, _BURST_S)[worst]
        return f"other programs used {used:.1f} {of_all} about {starts_s[worst] + _BURST_S / 2:.0f} s into the job"
    return None


def _means(timeline: Timeline, cores: Sequence[float], starts_s: Floats, span_s: float) -> Floats:
    """Of a figure for each of the trial's loads, over a span from each start."""
    first = timeline.loads[0]
    edges_s = np.array([first.t - first.span_s, *(load.t for load in timeline.loads)]) - timeline.origin
    core_seconds = np.append(0.0, np.cumsum(np.diff(edges_s) * cores))
    before, after = (np.interp(at_s, edges_s, core_seconds) for at_s in (starts_s, starts_s + span_s))
    return np.asarray((after - before) / span_s)
