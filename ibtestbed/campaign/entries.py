"""One entry of a scenario's ``faults``: a fault of some kind, or for a ramp one for each of its steps."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, ValidationError, ValidationInfo

from ibtestbed.errors import unknown
from ibtestbed.faults.base import Fault
from ibtestbed.faults.kinds import KINDS
from ibtestbed.faults.own import OwnFault
from ibtestbed.schema import MistakeError, Section

Entry = tuple[Fault, ...]


class Ramp(Section):
    ramp: Annotated[tuple[str, ...], Field(min_length=2, max_length=2)]
    steps: Annotated[int, Field(ge=2, le=100)] = 5


def read_entry(data: Any, info: ValidationInfo) -> Entry:
    """The context says whether a kind has a playbook of the user's own."""
    if not isinstance(data, dict):
        raise ValueError("a fault is a mapping, such as {kind: link_down, target: node1, at: 2s, duration: 3s}")
    assert info.context
    kind = _kind(data, info.context)
    ramps = {key: _ramp(key, value) for key, value in data.items() if isinstance(value, dict) and "ramp" in value}
    if not ramps:
        return (kind.model_validate(data),)
    first, last = (kind.model_validate(data | {key: each.ramp[end] for key, each in ramps.items()}) for end in (0, 1))
    steps = max(each.steps for each in ramps.values())
    for key in ramps:
        low, high = first.parameters().get(key), last.parameters().get(key)
        if not (isinstance(low, float) and isinstance(high, float)) or first.flap_s:
            raise MistakeError(f"{key!r} is not a strength, so it cannot be ramped", key)
        if first.kind == "bandwidth_limit" and (low <= 1) != (high <= 1):
            raise MistakeError("both ends of a ramp must be shares, or both rates", key)

    def at_step(key: str, step: int) -> float:
        return float(f"{getattr(first, key) + (getattr(last, key) - getattr(first, key)) * step / (steps - 1):.6g}")

    return tuple(first.model_copy(update={key: at_step(key, step) for key in ramps}) for step in range(steps))


def _kind(data: dict[str, Any], is_own: Callable[[str], bool]) -> type[Fault]:
    name = data.get("kind")
    if not isinstance(name, str):
        if misspelt := [key for key in data if all(key not in known.model_fields for known in KINDS.values())]:
            raise MistakeError(unknown("key", misspelt[0], Fault.model_fields), misspelt[0])
        raise ValueError("a fault needs one 'kind'; `ibtestbed faults` lists them")
    if name.strip() in KINDS:
        return KINDS[name.strip()]
    if not is_own(name.strip()):
        hint = " `ibtestbed faults` lists them. A kind of your own is KIND.yml, beside the campaign"
        raise MistakeError(unknown("kind", name, KINDS) + hint, "kind")
    return OwnFault


def _ramp(key: str, value: object) -> Ramp:
    try:
        return Ramp.model_validate(value)
    except ValidationError:
        raise MistakeError("a ramp is {ramp: [FROM, TO]}, and may have 'steps', from 2 to 100", key) from None
