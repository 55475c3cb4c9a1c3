"""The campaign format."""

import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from ibtestbed.campaign.costs import Cost
from ibtestbed.campaign.entries import Entry, read_entry
from ibtestbed.campaign.expect import Expect
from ibtestbed.campaign.protection import Protection
from ibtestbed.campaign.transport import Transport
from ibtestbed.campaign.workloads import WORKLOADS, Workload, read_workload
from ibtestbed.fabric.builtin import DEFAULT
from ibtestbed.schema import Section


def _one_line(name: str) -> str:
    if any(unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") for letter in name):
        raise ValueError(f"{name!r} holds a line break or a control character")
    return unicodedata.normalize("NFC", name)


Name = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_one_line)]
AnyWorkload = Annotated[Workload, PlainValidator(read_workload)]


class Scenario(Section):
    name: Name
    faults: Annotated[
        tuple[Annotated[Entry, PlainValidator(read_entry)], ...],
        Field(min_length=1, max_length=200),
    ]
    workload: AnyWorkload | None = None
    transport: Transport | None = None
    protection: Protection | None = None
    expect: Expect | None = None


class Campaign(Section):
    name: Name
    topology: Annotated[str, Field(min_length=1, max_length=4096)] = DEFAULT
    workload: AnyWorkload
    transport: Transport = Transport()
    protection: Protection = Protection()
    cost: Cost | None = None
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    scenarios: Annotated[tuple[Scenario, ...], Field(max_length=200)] = ()

    @model_validator(mode="before")
    @classmethod
    def _name_workloads(cls, data: Any) -> Any:
        """A scenario's workload is the campaign's, unless it names another."""
        match data:
            case {"workload": {"name": str(name)}, "scenarios": list(scenarios)} if name.strip() in WORKLOADS:
                return {**data, "scenarios": [_with_workload_name(scenario, name) for scenario in scenarios]}
        return data


def _with_workload_name(scenario: Any, name: str) -> Any:
    match scenario:
        case {"workload": dict(own)} if not own.get("name"):
            return {**scenario, "workload": own | {"name": name}}
    return scenario
