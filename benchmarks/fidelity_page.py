"""Scores the twin against each kind of real queue pair, and fills in the page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import jinja2

from ibtestbed.fabric.retries import budget_s

OUTAGES = ("link_down", "link_flap", "blackhole")
LEAST_AGREEMENT, MOST_STALL_ERROR = 0.9, 0.2

Data = Mapping[str, Any]


@dataclass(frozen=True)
class Score:
    model: str
    real: str
    agreed: int
    compared: int
    stall_errors: list[float]  # As shares of the real stall, in the outages that both survived.
    disagreements: list[str]

    @property
    def stall_error(self) -> float | None:
        return median(self.stall_errors) if self.stall_errors else None


def describe(scenario: Data) -> str:
    fault = scenario["fault"]
    strength = "of {rate}" if "rate" in fault else "twice for {down}" if "down" in fault else "for {duration}"
    return f"`{fault['kind']}` {strength.format(**fault)}"


def show(result: Data | None) -> str:
    if not result:
        return "not run, or invalid"
    if result["outcome"] == "completed":
        return f"stalled {result['stall_s']:.2f} s"
    return f"**{result['outcome']}**" + ("" if result["cause"] == "retries_exceeded" else f" ({result['cause']})")


def score(model: Data, real: Data, scenarios: Sequence[Data]) -> Score:
    pairs = [
        (each, model["results"][each["name"]], real["results"][each["name"]])
        for each in scenarios
        if each["name"] in model["results"].keys() & real["results"].keys()
    ]
    errors, disagreements = [], []
    for scenario, ours, theirs in pairs:
        is_timed = scenario["fault"]["kind"] in OUTAGES and ours["outcome"] == theirs["outcome"] == "completed"
        errors += [abs(ours["stall_s"] / theirs["stall_s"] - 1)] if is_timed else []
        if ours["outcome"] != theirs["outcome"] or (is_timed and errors[-1] > MOST_STALL_ERROR):
            disagreements.append(f"| {scenario['name']} | {describe(scenario)} | {show(theirs)} | {show(ours)} |")
    agreed = sum(ours["outcome"] == theirs["outcome"] for _, ours, theirs in pairs)
    return Score(model["label"], real["label"], agreed, len(pairs), errors, disagreements)


def _scores(columns: Data, scenarios: Sequence[Data]) -> Iterator[Score]:
    for real in (own for name, own in columns.items() if name not in ("twin", "ip")):
        yield from (score(columns[name], real, scenarios) for name in ("twin", "ip"))


def render(kept: Data, scenarios: Sequence[Data]) -> str:
    text = Path(__file__).with_name("fidelity.md.j2").read_text()
    scores = list(_scores(kept["columns"], scenarios))
    return (
        jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
        .from_string(text)
        .render(
            kept,
            scenarios=scenarios,
            scores=scores,
            budget_s=budget_s,
            describe=describe,
            show=show,
            least_agreement=LEAST_AGREEMENT,
            most_stall_error=MOST_STALL_ERROR,
        )
    )
