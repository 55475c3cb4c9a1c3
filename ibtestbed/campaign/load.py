"""From a campaign file's bytes to its plan, or to the line of each mistake."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ibtestbed.campaign import sweeps
from ibtestbed.campaign.document import read_document
from ibtestbed.campaign.model import Campaign
from ibtestbed.campaign.plan import Plan
from ibtestbed.campaign.planner import choose, make_plan
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.builtin import TOPOLOGIES
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Topology
from ibtestbed.schema import Location, MistakeError

_MOST_MISTAKES = 20


@dataclass(frozen=True)
class Loaded:
    campaign: Campaign  # With the first value of each sweep.
    plan: Plan
    resolved_text: str  # It loads to the same plan.


def load(
    content: bytes,
    source: str,
    find_scope: Callable[[Topology], Scope],
    only: Sequence[str] = (),
    is_own_kind: Callable[[str], bool] = lambda _: False,
    home: str = ".",
) -> Loaded:
    """The lab is asked for its scope only once the file itself is sound. Paths count from the folder ``home``."""
    document = read_document(content, source)
    data: Any = document.data
    number = None
    try:
        axes = sweeps.find_axes(data)
        first = sweeps.with_values(data, {place: each[0] for own in axes.values() for place, each in own.items()})
        campaign = Campaign.model_validate(first, context=is_own_kind)
        points = []
        for number, own in axes.items():
            for typed in sweeps.each_choice(own):
                chosen = sweeps.with_values(first, typed)
                chosen = chosen | {"scenarios": [] if number is None else [chosen["scenarios"][number]]}
                points.append(sweeps.Point(number, Campaign.model_validate(chosen, context=is_own_kind), typed))
        points = choose(campaign, points, only)
        plan = make_plan(campaign, points, find_scope(TOPOLOGIES[campaign.topology]), home)
        has_files = any(trial.job.files for trial in plan.trials)
        return Loaded(campaign, plan, _resolved_text(campaign, data, axes[None], home if has_files else None))
    except ValidationError as error:
        details = error.errors()
        # A list whose items all failed is also reported as too short.
        mistakes = [_explain(d) for d in details if d["type"] != "too_short" or not _has_inner(d, details)]
        if number is not None:  # That scenario was checked alone.
            mistakes = [(("scenarios", number, *at[2:]) if at[0] == "scenarios" else at, why) for at, why in mistakes]
    except MistakeError as error:
        mistakes = [(error.location, str(error))]
    lines = sorted((document.line(location), message) for location, message in mistakes)
    raise InputError("\n".join(document.say(*line) for line in lines[:_MOST_MISTAKES]))


def _resolved_text(campaign: Campaign, data: Any, axes: sweeps.Axes, home: str | None) -> str:
    """The campaign's defaults are written out. The scenarios stay as typed, since each overrides only what it names."""
    top = campaign.model_dump(mode="json", exclude_none=True, exclude={"scenarios", "workload"})
    # One workload's defaults would be mistakes in another.
    top["workload"] = campaign.workload.model_dump(
        mode="json", exclude_none=True, exclude_unset=("workload", "name") in axes
    )
    if home:
        top["workload"]["folder"] = str(PurePath(home, campaign.workload.folder or ""))
    top = sweeps.with_values(top, {place: {"sweep": values} for place, values in axes.items()})
    return yaml.safe_dump(top | {"scenarios": data.get("scenarios") or []}, sort_keys=False, allow_unicode=True)


def _has_inner(outer: ErrorDetails, details: list[ErrorDetails]) -> bool:
    return any(d["loc"][: len(outer["loc"])] == outer["loc"] and d is not outer for d in details)


def _explain(detail: ErrorDetails) -> tuple[Location, str]:
    location, context, value = detail["loc"], detail.get("ctx", {}), detail["input"]
    key = next((part for part in reversed(location) if isinstance(part, str)), "campaign")
    match detail["type"]:
        case "value_error" if isinstance(context["error"], MistakeError):
            return (*location, *context["error"].location), str(context["error"])
        case "value_error":
            return location, f"{key}: {context['error']}"
        case "missing":
            return location, f"missing key {key!r}"
        case "literal_error":
            return location, unknown(key, str(value), re.findall(r"'(\w+)'", context["expected"]))
        case "model_type" | "dict_type":
            wanted = "keys and values, such as {key: value}"
        case "tuple_type":
            wanted = "a list, such as [a, b]"
        case "string_type":
            wanted = "one value"
        case "int_parsing" | "int_type":
            wanted = "a whole number"
        case "bool_parsing" | "bool_type":
            wanted = "true or false"
        case "float_parsing" | "float_type":
            wanted = "a number"
        case "too_short":
            wanted = f"{context['min_length']} or more items"
        case "too_long":
            wanted = f"{context['max_length']} items at most"
        case _:
            return location, f"{key}: {_quote(value)}: {detail['msg'].replace('Input', 'it')}"
    return location, f"{key}: expected {wanted}, not {_quote(value)}"


def _quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
