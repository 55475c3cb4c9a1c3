"""A campaign's ``cost``: the user's own figures, with which the report prices each protection."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ibtestbed.schema import MistakeError, Section
from ibtestbed.units import Seconds, Watts


class Cost(Section):
    node_power: Watts | None = None
    node_hour_price: Annotated[float, Field(ge=0, le=1e9)] | None = None
    currency: Annotated[str, Field(max_length=10)] = ""
    # For the projection:
    cluster_nodes: Annotated[int, Field(ge=2, le=10**7)] | None = None
    failures_per_node_year: Annotated[float, Field(ge=1e-9, le=1e5)] | None = None
    checkpoint_time: Annotated[Seconds, Field(gt=0)] | None = None
    restart_time: Seconds | None = None
    job_hours: Annotated[float, Field(ge=0.001, le=1e5)] | None = None

    @model_validator(mode="after")
    def _projects_or_not(self) -> Self:
        needed = ("cluster_nodes", "failures_per_node_year")
        given = sorted(self.model_fields_set & {*needed, "checkpoint_time", "restart_time", "job_hours"})
        if given and (missing := [key for key in needed if key not in given]):
            raise MistakeError(f"{given[0]!r} is for the projection, which also needs {missing[0]!r}", given[0])
        return self
