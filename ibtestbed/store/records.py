"""What a run folder holds. These fields are a stored format: add to them, with defaults, and never change one.

``t`` is seconds since 1970 on the controller's clock, kept steady for the run. Nodes' times are converted to it.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from ibtestbed.campaign.plan import Plan
from ibtestbed.fabric.topology import Cable, Port

FORMAT = 1

# `refused`: nothing was injected. `ineffective`: it did not read back. `stuck`: its undo did not read back.
# `up` and `down` are the turns of a flap.
Phase = Literal["skipped", "refused", "started", "effective", "up", "down", "ineffective", "reverted", "stuck"]
# `finished`: every rank exited by itself, or one failed. `broken`: the testbed failed.
Ending = Literal["finished", "hung", "interrupted", "broken"]


class Record(BaseModel):
    # JSON has no NaN, and a NaN loss is a result: it is stored as the string "NaN".
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class RunInfo(Record):
    format: int = FORMAT
    id: str
    started: float
    lab: str
    caveats: tuple[str, ...]
    versions: dict[str, str]
    plan: Plan


class Timed(Record):
    t: float


class PortSample(Timed):
    port: Port
    state: str
    rate_gbps: float
    counters: dict[str, int]  # Cumulative; only those that were read at this moment.


class ClockOffset(Record):
    offset_s: float  # The node's monotonic clock less the run's.
    uncertainty_s: float


class TrialStarted(Timed):
    event: Literal["trial_started"] = "trial_started"
    clocks: dict[str, ClockOffset]


class Routing(Timed):
    """Written at a trial's start and whenever it changes."""

    event: Literal["routing"] = "routing"
    lids: dict[str, int]  # Of the port that each host's jobs use.
    tables: dict[str, dict[int, int]]  # switch -> LID -> port


class RankConnected(Timed):
    event: Literal["rank_connected"] = "rank_connected"
    rank: int
    backend: str
    interface: str


class StepFinished(Timed):
    event: Literal["step"] = "step"
    rank: int
    step: int
    step_time_s: float
    samples: int
    loss: float
    accuracy: float | None = None


class Weights(Timed):
    event: Literal["weights"] = "weights"
    rank: int
    weights_sha256: str
    weights_sketch: tuple[float, ...]


class RankExited(Timed):
    event: Literal["rank_exited"] = "rank_exited"
    rank: int
    code: int | None = None  # Negative for a signal.


class FaultPlanned(Timed):
    event: Literal["fault_planned"] = "fault_planned"
    fault: int
    planned: float
    cables: tuple[Cable, ...]


class FaultChanged(Timed):
    event: Literal["fault"] = "fault"
    fault: int
    phase: Phase
    detail: str = ""
    mechanism: str | None = None
    emulated: bool | None = None


class TrialEnded(Timed):
    event: Literal["trial_ended"] = "trial_ended"
    ending: Ending
    reason: str = ""
    cpu_pressure: float | None = None


Event = Annotated[
    TrialStarted
    | Routing
    | RankConnected
    | StepFinished
    | Weights
    | RankExited
    | FaultPlanned
    | FaultChanged
    | TrialEnded,
    Field(discriminator="event"),
]
