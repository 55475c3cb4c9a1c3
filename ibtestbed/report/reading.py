"""Feeds a run folder's trials to the analysis, a few at a time."""

import gc
from collections.abc import Sequence
from functools import lru_cache

from ibtestbed.analysis.conclusions import summarise
from ibtestbed.analysis.digest import Digest, Draw, digest
from ibtestbed.analysis.summary import Summary
from ibtestbed.analysis.timeline import Timeline, build_timeline
from ibtestbed.campaign.plan import Trial
from ibtestbed.fabric.topology import Topology
from ibtestbed.store.runfolder import RunFolder

_A_BATCH = 40
_MOST_WORKERS = 4

Pair = tuple[Trial, Trial]  # A trial, and its baseline.


def analyse(folder: RunFolder) -> Summary:
    info = folder.info()
    return summarise(info, digests(folder, info.plan.trials, info.plan.topology), resumed(folder))


def resumed(folder: RunFolder) -> list[float]:
    return [each.started for each in folder.resumptions()]


def digests(folder: RunFolder, trials: Sequence[Trial], topology: Topology, draw: Draw | None = None) -> list[Digest]:
    """Of those that were started, in order. Their baselines must be among them. A long run is shared among cores."""
    by_id = {trial.id: trial for trial in trials}
    pairs = sorted(((trial, by_id[trial.baseline_id]) for trial in trials), key=lambda pair: pair[1].id)
    batches = [pairs[start : start + _A_BATCH] for start in range(0, len(pairs), _A_BATCH)]
    if len(batches) > 2:
        from joblib import Parallel, cpu_count, delayed

        work = (delayed(_batch)(folder, batch, topology, draw) for batch in batches)
        done = Parallel(min(_MOST_WORKERS, cpu_count()))(work)
    else:
        done = [_batch(folder, pairs, topology, draw)]
    found = {each.trial.id: each for batch in done for each in batch}
    return [found[trial.id] for trial in trials if trial.id in found]


def _batch(folder: RunFolder, pairs: Sequence[Pair], topology: Topology, draw: Draw | None) -> list[Digest]:
    by_id = {trial.id: trial for pair in pairs for trial in pair}

    @lru_cache(1)  # The pairs come in the order of their baselines.
    def read_baseline(trial_id: str) -> Timeline | None:
        record = folder.trial(by_id[trial_id])
        return build_timeline(record, topology) if record else None

    def read(trial: Trial) -> tuple[Timeline | None, Timeline | None]:
        baseline = read_baseline(trial.baseline_id)
        if trial.is_baseline:
            return baseline, baseline
        record = folder.trial(trial)
        return baseline, build_timeline(record, topology, baseline) if record else None

    read_pairs = (read(trial) for trial, _ in pairs)
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)  # A trial is tens of thousands of objects, with no cycle among them.
    try:
        return [digest(timeline, baseline, topology, draw) for baseline, timeline in read_pairs if timeline]
    finally:
        gc.set_threshold(*thresholds)
