"""The campaign format."""

import unicodedata
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PlainValidator

from ibtestbed.campaign.entries import Entry, read_entry
from ibtestbed.campaign.expect import Expect
from ibtestbed.errors import unknown
from ibtestbed.fabric.builtin import DEFAULT, TOPOLOGIES
from ibtestbed.schema import Section
from ibtestbed.units import Seconds


def _known_topology(name: str) -> str:
    if name not in TOPOLOGIES:
        raise ValueError(unknown("topology", name, TOPOLOGIES))
    return name


def _one_line(name: str) -> str:
    if any(unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") for letter in name):
        raise ValueError(f"{name!r} holds a line break or a control character")
    return name


def _at_least_a_second(seconds: float) -> float:
    if seconds < 1:
        raise ValueError(f"'{seconds:g}s' is too short for a job to start; the least is 1s")
    return seconds


Name = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_one_line)]
Limit = Annotated[Seconds, AfterValidator(_at_least_a_second)]


class Workload(Section):
    name: Literal["train"] = "train"
    nodes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None  # Every compute node.
    steps: Annotated[int, Field(ge=2, le=1_000_000)] = 600
    batch_size: Annotated[int, Field(ge=1, le=4096)] = 32  # For each rank.
    learning_rate: Annotated[float, Field(gt=0)] = 0.1
    hang_limit: Limit | None = None  # The transport's timeout and ten seconds.


class Transport(Section):
    path: Literal["ip", "verbs"] = "ip"
    timeout: Limit = 30.0


class Scenario(Section):
    name: Name
    faults: Annotated[
        tuple[Annotated[Entry, PlainValidator(read_entry)], ...],
        Field(min_length=1, max_length=200),
    ]
    workload: Workload | None = None
    transport: Transport | None = None
    protection: Literal["none"] | None = None
    expect: Expect | None = None


class Campaign(Section):
    name: Name
    topology: Annotated[str, AfterValidator(_known_topology)] = DEFAULT
    workload: Workload
    transport: Transport = Transport()
    protection: Literal["none"] = "none"
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    scenarios: Annotated[tuple[Scenario, ...], Field(max_length=200)] = ()
