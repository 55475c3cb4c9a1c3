"""The run's own figures, as data. The report draws them with plotly.js, and ``export`` with Matplotlib."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ibtestbed.analysis.effects import MEASURES
from ibtestbed.analysis.outages import with_outages
from ibtestbed.analysis.summary import BreakingPoint, Effect, Summary, TrialSummary
from ibtestbed.campaign.plan import BASELINE

BLUE, RED, GREY = "#1f6fb2", "#c8372d", "#9aa5b1"
_COLOURS = (BLUE, "#e0a020", "#2a9d78", "#7b4fa3", RED, "#5a6673")
_AXES = {
    "accuracy": ("accuracy (points)", 100),
    "latency_s.p99": ("latency p99 (\N{MULTIPLICATION SIGN} baseline)", 1),
    "throughput_per_s": ("throughput (% of baseline)", 100),
    "availability": ("availability (points)", 100),
    "recovery_s": ("recovery (s)", 1),
}


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    trial: str = ""  # The first of those behind it.
    is_least: bool = False  # The truth is this or more.


@dataclass(frozen=True)
class Series:
    name: str
    style: Literal["line", "dashes", "dots", "crosses"]
    colour: str
    marks: list[Mark]


@dataclass(frozen=True)
class Axis:
    label: str
    is_log: bool = False
    ticks: dict[float, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Panel:
    x: Axis
    y: Axis
    series: list[Series]


@dataclass(frozen=True)
class Plot:
    title: str
    panels: list[Panel]


def dose_responses(summary: Summary) -> Iterator[Plot]:
    """One for each scenario that sweeps a number. Its other sweeps make the lines."""
    scenarios: dict[tuple[str, str], list[TrialSummary]] = {}
    for title in summary.effects_of:
        first = summary.by_title[title][0]
        scenarios.setdefault((first.scenario, first.job), []).append(first)
    for (scenario, job), points in scenarios.items():
        if not (key := _dose(summary, points)):
            continue
        ticks = {float(point.params[key]): _split(point, key)[0] for point in points}
        x_axis = Axis(key, min(ticks) > 0, ticks)
        lines: dict[str, list[TrialSummary]] = {}
        for point in sorted(points, key=lambda point: point.params[key]):
            lines.setdefault(_split(point, key)[1], []).append(point)
        panels = []
        for measure in MEASURES:
            series = [
                Series(name, "line", _COLOURS[number % len(_COLOURS)], list(_marks(summary, own, key, measure)))
                for number, (name, own) in enumerate(lines.items())
            ]
            if any(each.marks for each in series):
                panels.append(Panel(x_axis, Axis(_AXES[measure][0], measure == "latency_s.p99"), series))
        yield Plot(f"{scenario}: {job}", panels)


def _dose(summary: Summary, points: list[TrialSummary]) -> str | None:
    """A fault's own number, before one of the job's."""
    keys = [key for key in points[0].params if all(type(point.params[key]) in (int, float) for point in points)]
    of_job = {key for trial in summary.trials if trial.scenario == BASELINE for key in trial.params}
    varied = [key for key in reversed(keys) if len({point.params[key] for point in points}) > 1]
    return min(varied, key=of_job.__contains__, default=None)


def _split(point: TrialSummary, key: str) -> tuple[str, str]:
    """That key's value as it was typed, and the rest of the point."""
    parts = point.point.split(", ")
    own = next(part for part in parts if part.startswith(f"{key}="))
    return own.partition("=")[2], ", ".join(part for part in parts if part != own)


def _marks(summary: Summary, points: list[TrialSummary], key: str, measure: str) -> Iterator[Mark]:
    for point in points:
        effect: Effect | None = summary.effects_of[point.title].get(measure)
        if effect and effect.estimate is not None and effect.verdict != "lost":
            scale = _AXES[measure][1]
            low, high = (None if end is None else end * scale for end in (effect.low, effect.high))
            yield Mark(point.params[key], effect.estimate * scale, low, high, point.id, bool(effect.censored))


def of_search(search: BreakingPoint) -> Plot:
    probes = list(enumerate(search.probes, 1))
    held, broke = ([Mark(n, p.value, trial=p.trial) for n, p in probes if p.held == way] for way in (True, False))
    series = [Series("held", "dots", BLUE, held), Series("broke", "crosses", RED, broke)]
    x_axis = Axis("trial", ticks={float(number): str(number) for number, _ in probes})
    return Plot(search.title, [Panel(x_axis, Axis(search.key, all(p.value for p in search.probes)), series)])


def of_retries(summary: Summary) -> Plot | None:
    """The measured line runs midway, by ratio, between the longest outage survived and the shortest that killed."""
    if not (lines := [line for line in summary.retry_lines if line.budget_s]):
        return None
    trials = [trial for trial in with_outages(summary.trials) if trial.transport["retry_budget_s"]]
    lived, died = (
        [Mark(t.transport["retry_budget_s"], t.outage_s or 0, trial=t.id) for t in trials if bool(t.cause) == is_dead]
        for is_dead in (False, True)
    )
    measured = [
        Mark(line.budget_s, (line.longest_survived_s * line.shortest_fatal_s) ** 0.5)
        for line in lines
        if line.longest_survived_s and line.shortest_fatal_s
    ]
    series = [
        Series("formula", "dashes", GREY, [Mark(s, s) for s in (lines[0].budget_s / 1.5, lines[-1].budget_s * 1.5)]),
        Series("measured", "line", "#1c2733", measured),
        Series("survived", "dots", BLUE, lived),
        Series("died", "crosses", RED, died),
    ]
    ticks = {line.budget_s: f"{line.budget_s:.2g}" for line in lines}
    return Plot(
        "Outages and retry budgets", [Panel(Axis("retry budget (s)", True, ticks), Axis("outage (s)", True), series)]
    )
