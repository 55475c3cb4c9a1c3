"""From a campaign file's bytes to its plan, or to the line of each mistake."""

import re
from collections.abc import Callable, Sequence

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ibtestbed.campaign.document import read_document
from ibtestbed.campaign.model import Campaign
from ibtestbed.campaign.plan import Plan
from ibtestbed.campaign.planner import make_plan
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.scope import Scope
from ibtestbed.schema import Location, MistakeError

_MOST_MISTAKES = 20


def load(
    content: bytes, source: str, find_scope: Callable[[], Scope], only: Sequence[str] = ()
) -> tuple[Campaign, Plan]:
    """The lab is asked for its scope only once the file itself is sound."""
    document = read_document(content, source)
    try:
        campaign = Campaign.model_validate(document.data)
        return campaign, make_plan(campaign, find_scope(), only)
    except ValidationError as error:
        details = error.errors()
        # A list whose items all failed is also reported as too short.
        mistakes = [_explain(d) for d in details if d["type"] != "too_short" or not _has_inner(d, details)]
    except MistakeError as error:
        mistakes = [(error.location, str(error))]
    lines = sorted((document.line(location), message) for location, message in mistakes)
    raise InputError("\n".join(document.say(*line) for line in lines[:_MOST_MISTAKES]))


def resolved_text(campaign: Campaign) -> str:
    """The campaign with its defaults written out. It loads to the same plan."""
    data = campaign.model_dump(mode="json", exclude_none=True)
    # A scenario overrides only the keys that it names.
    data["scenarios"] = [each.model_dump(mode="json", exclude_unset=True) for each in campaign.scenarios]
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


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
            what = "workload" if key == "name" else key
            return location, unknown(what, str(value), re.findall(r"'(\w+)'", context["expected"]))
        case "model_type":
            wanted = "keys and values, such as {key: value}"
        case "tuple_type":
            wanted = "a list, such as [a, b]"
        case "string_type":
            wanted = "one value"
        case "int_parsing" | "int_type":
            wanted = "a whole number"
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
