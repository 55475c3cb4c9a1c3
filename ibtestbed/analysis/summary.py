"""The contents of ``summary.json``. These fields are a stored format."""

from dataclasses import dataclass, field
from typing import Any

from ibtestbed.campaign.expect import Cause, Integrity, Outcome, RecoveryStatus
from ibtestbed.campaign.plan import title

FORMAT = 1
ANALYSIS_VERSION = 1  # Raised when a definition changes.


@dataclass(frozen=True)
class Latency:
    p50: float | None
    p99: float | None
    max: float | None


@dataclass(frozen=True)
class RankTimes:
    rank: int
    node: str
    compute_s: float
    wait_s: float


@dataclass(frozen=True)
class CollectiveSummary:
    operation: str
    size_bytes: int
    time_s: float
    algorithm_bytes_per_s: float
    bus_bytes_per_s: float
    wrong: int


@dataclass(frozen=True, kw_only=True)
class RequestSummary:
    due: int
    timely: int
    late: int
    lost: int
    wrong: int  # Of the timely and the late.
    retried: int
    rate_per_s: float
    capacity_per_s: float | None
    deadline_s: float
    first_token_s: Latency | None
    between_tokens_s: Latency | None


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """All null where there is no baseline to recover to, or the fault never fired."""

    recovery_s: float | None = None
    recovery_after_revert_s: float | None = None
    recovery_status: RecoveryStatus | None = None


@dataclass(frozen=True, kw_only=True)
class FaultSummary(Recovery):
    kind: str
    target: str
    parameters: dict[str, Any]
    cables: list[str]
    mechanism: str | None
    emulated: bool | None
    planned_s: float | None
    started_s: float | None
    effective_s: float | None
    reverted_s: float | None
    verified: bool
    exposed: bool
    cycles: int
    detected_s: dict[str, float] = field(default_factory=dict)  # By detector, from the start.
    named_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Detection:
    kind: str
    where: list[str]
    at_s: float
    first_alarm_s: float  # Under any name.
    detector: str
    evidence: str
    is_right: bool


@dataclass(frozen=True, kw_only=True)
class TrialSummary(Recovery):
    id: str
    scenario: str
    params: dict[str, Any]
    point: str
    repeat: int
    attempt: int
    baseline_id: str
    relayed: list[str]
    workload: dict[str, Any]
    transport: dict[str, Any]
    workload_seed: int
    fault_seed: int
    cpu_pressure: float | None
    valid: bool
    invalid_reason: str | None
    exposed: bool
    outcome: Outcome
    cause: Cause | None
    cause_rank: int | None
    cause_text: str | None
    stacks: dict[int, str]
    integrity: Integrity
    accuracy: float | None
    held_out_loss: float | None
    target_accuracy: float | None
    time_to_accuracy_s: float | None
    weights_sha256: str | None
    latency_s: Latency
    throughput_per_s: float | None
    availability: float | None
    stall_s: float | None
    restarts: int = 0
    lost_steps: int = 0
    protection: str = "none"
    checkpoint_s: float | None = None
    failovers: int = 0
    no_path_s: dict[str, float] = field(default_factory=dict)  # By node.
    retransmission_timeouts: int | None = None
    steps: int
    duration_s: float
    ranks: list[RankTimes]
    requests: RequestSummary | None
    collectives: list[CollectiveSummary]
    faults: list[FaultSummary]
    detections: list[Detection] = field(default_factory=list)
    false_alarms: dict[str, int] = field(default_factory=dict)  # By detector.

    @property
    def title(self) -> str:
        return title(self.scenario, self.point)

    @property
    def finished(self) -> bool:
        return self.outcome in ("completed", "restarted")


@dataclass(frozen=True, kw_only=True)
class Priced:
    protection: str
    node_hours: float
    energy_kwh: float | None
    money: float | None


@dataclass(frozen=True, kw_only=True)
class ProtectionCost(Priced):
    title: str
    trials: int
    finished: int
    time_to_accuracy_s: float | None
    lost_steps: float
    time_lost_s: float | None


@dataclass(frozen=True, kw_only=True)
class Projected(Priced):
    share: float


@dataclass(frozen=True, kw_only=True)
class Projection:
    cluster_nodes: int
    between_failures_s: float
    checkpoint_s: float | None
    best_interval_s: float | None
    restart_s: float | None
    failover_s: float | None
    failover_slowing: float | None
    given: list[str]  # The campaign's keys that stand in place of what was measured.
    lost_in_30_days: list[Projected]


@dataclass(frozen=True)
class Check:
    """One expectation, in one valid trial."""

    scenario: str
    trial: str
    measure: str
    passed: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class Summary:
    format: int = FORMAT
    analysis_version: int = ANALYSIS_VERSION
    run: str
    campaign: str
    lab: str
    trials_planned: int
    trials: list[TrialSummary]
    expectations: list[Check]
    protections: list[ProtectionCost] = field(default_factory=list)
    projection: Projection | None = None

    def by_title(self) -> dict[str, list[TrialSummary]]:
        """Each point of a sweep is apart."""
        groups: dict[str, list[TrialSummary]] = {}
        for trial in self.trials:
            groups.setdefault(trial.title, []).append(trial)
        return groups

    def baseline_of(self, trial: TrialSummary) -> TrialSummary | None:
        return next((each for each in self.trials if each.id == trial.baseline_id and each.valid), None)
