"""The methods section, written from what the run folder says of itself."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from statistics import median

from ibtestbed.analysis import statistics
from ibtestbed.analysis.effects import MEASURES
from ibtestbed.analysis.summary import Summary
from ibtestbed.campaign.plan import Job
from ibtestbed.report.vulnerability import show_change
from ibtestbed.store.records import RunInfo

_MOST_LISTED = 12


def started(info: RunInfo) -> str:
    return f"{datetime.fromtimestamp(info.started, UTC):%Y-%m-%d %H:%M} UTC"


def methods(info: RunInfo, summary: Summary) -> dict[str, str]:
    """A paragraph under each heading."""
    plan, trials = info.plan, summary.trials
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    pressures = [trial.cpu_pressure for trial in trials if trial.cpu_pressure is not None]
    pressure = f" In the median trial, some task waited for a core {median(pressures or [0]):.0%} of the time."
    fired = [fault for trial in trials for fault in trial.faults if fault.mechanism]
    ways = _listed(f"{fault.kind} by {fault.mechanism}{' (emulated)' * bool(fault.emulated)}" for fault in fired)
    seeds = sorted({trial.workload_seed for trial in plan.trials})
    invalid = Counter(trial.invalid_reason for trial in trials if not trial.valid)
    tests = sum(effect.p is not None for effect in summary.effects)
    corrected = f"The {tests} two-sided tests are" if tests > 1 else "Two-sided tests, where the repeats allow any, are"
    least = ", ".join(
        f"{each.name.lower()} {show_change(key, each.shown(each.negligible) or 0)}" for key, each in MEASURES.items()
    )
    return {
        "Testbed": f"Run {info.id} began on {started(info)}, on the {info.lab} lab with the topology "
        f"{plan.topology.name}. It used {versions or 'unrecorded versions'}, and analysis version "
        f"{summary.analysis_version}.{pressure * bool(pressures)}",
        "Jobs": f"{_listed(_job(trial.job) for trial in plan.trials)}.",
        "Faults": f"Each injection and each undo was read back: {sum(fault.verified for fault in fired)} of "
        f"{len(fired)} were verified. The mechanisms were: {ways or 'none'}.",
        "Design": f"Of {len(plan.trials)} planned trials, {len(trials)} were started, and {invalid.total()} of those "
        f"were left out as invalid{f' ({_listed(map(str, invalid))})' * bool(invalid)}. Validity does not depend on "
        f"the outcome. The repeats had the seeds {seeds[0]} to {seeds[-1]}. Each ran every scenario in the campaign's "
        "order, which is not shuffled. Every trial is paired with an earlier baseline of its repeat, with the same "
        "job and seed and no fault.",
        "Statistics": "The trial is the unit. An effect is the mean over repeats of the change from the paired "
        "baseline: a difference for accuracy, availability and recovery, a ratio for throughput, and a ratio on a log "
        f"scale for latency. Intervals are Student's t at {statistics.CONFIDENCE:.0%}, each taken alone, and need "
        f"{statistics.LEAST_REPEATS} repeats. {corrected} corrected together by Benjamini and "
        f"Hochberg's method, to a false discovery rate of {statistics.FALSE_DISCOVERIES:.0%}. An effect is claimed "
        f"only if it passes, and is no smaller, either way, than these: {least}. "
        "A recovery that was not seen is censored: it counts as the least that it "
        "can have been, so the mean is a lower bound. A job that died has its throughput and availability over the "
        "time that it should have run, and no final accuracy or latency.",
        "Limits": " ".join(info.caveats) or "The lab declared none.",
    }


def _job(job: Job) -> str:
    timers = f" with ib_timeout {job.ib_timeout} and retry_count {job.retry_count}" * (job.ib_timeout is not None)
    return f"{job.text}, on {len(job.nodes)} nodes, over {job.path_text}{timers}, and a timeout of {job.timeout_s:g} s"


def _listed(texts: Iterable[str]) -> str:
    own = list(dict.fromkeys(texts))
    return "; ".join(own[:_MOST_LISTED]) + f"; and {len(own) - _MOST_LISTED} more" * (len(own) > _MOST_LISTED)
