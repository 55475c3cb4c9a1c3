"""The five measures for each scenario, as text for the report and the terminal."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from statistics import median

from ibtestbed.analysis.summary import Summary, TrialSummary
from ibtestbed.campaign.expect import TIMINGS
from ibtestbed.campaign.plan import BASELINE
from ibtestbed.units import show_rate, show_seconds, show_share

# Each column's heading, its measure, and how to show it.
COLUMNS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "Accuracy": ("accuracy", show_share),
    "Latency p50": ("latency_s.p50", show_seconds),
    "Latency p99": ("latency_s.p99", show_seconds),
    "Throughput": ("throughput_per_s", show_rate),
    "Availability": ("availability", show_share),
    "Stall": ("stall_s", show_seconds),
    "Recovery": ("recovery_s", show_seconds),
}


@dataclass(frozen=True)
class Cell:
    value: str
    against_baseline: str = ""
    spread: str = ""


@dataclass(frozen=True)
class Row:
    scenario: str
    valid: str
    outcome: str
    integrity: str
    cells: dict[str, Cell]


def values(trials: Iterable[TrialSummary], measure: str) -> list[float]:
    return [value for value in map(attrgetter(measure), trials) if value is not None]


def timed(trials: Iterable[TrialSummary]) -> list[TrialSummary]:
    return [trial for trial in trials if trial.is_timed]


def show_death(dead: Iterable[TrialSummary]) -> str:
    return f"died at {median(trial.duration_s for trial in dead):.1f} s"


def baseline_pairs(summary: Summary, trials: Iterable[TrialSummary], measure: str) -> list[tuple[float, float]]:
    """Each trial's value beside its own baseline's, where both have one."""
    both = (values([trial, baseline], measure) for trial in trials if (baseline := summary.baseline_of(trial)))
    return [(pair[0], pair[1]) for pair in both if len(pair) == 2]


def rows(summary: Summary) -> list[Row]:
    found = []
    for title, trials in summary.by_title.items():
        valid = [trial for trial in trials if trial.valid]
        cells = {heading: _cell(summary, trials[0].scenario, valid, *column) for heading, column in COLUMNS.items()}
        outcome, integrity = _tally(t.outcome for t in valid), _tally(t.integrity for t in valid)
        disturbed = len(valid) - len(timed(valid))
        counts = f"{len(valid)}/{len(trials)}" + f", {disturbed} disturbed" * bool(disturbed)
        found.append(Row(title, counts, outcome, integrity, cells))
    return found


def _tally(words: Iterable[str]) -> str:
    counts = Counter(word.replace("_", " ") for word in words)
    if len(counts) < 2:
        return next(iter(counts), "invalid")
    return ", ".join(f"{count} {word}" for word, count in counts.most_common())


def _cell(
    summary: Summary,
    scenario: str,
    trials: list[TrialSummary],
    measure: str,
    show: Callable[[float | None], str],
) -> Cell:
    trials = timed(trials) if measure in TIMINGS else trials
    known = values(trials, measure)
    if measure == "recovery_s" and trials and not any(trial.finished for trial in trials):
        return Cell("never", show_death(trials))
    censored = sum(trial.recovery_status == "censored" for trial in trials) if measure == "recovery_s" else 0
    spread = f"{show(min(known))} to {show(max(known))}" if len(known) > 1 else ""
    if censored:
        # A median of those that did recover would flatter the scenario.
        return Cell("not seen" + (f" in {censored}/{len(trials)}" if known else ""), spread=spread)
    if not known:
        return Cell(show(None))
    pairs = [] if scenario == BASELINE else baseline_pairs(summary, trials, measure)
    against = ""
    if pairs and show is show_share:
        against = f"{median(own - base for own, base in pairs) * 100:+z.1f} points"
    elif pairs and all(base for _, base in pairs):
        against = f"{median(own / base for own, base in pairs):.2f}\N{MULTIPLICATION SIGN}"
    return Cell(show(median(known)), against, spread)
