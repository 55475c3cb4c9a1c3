"""The trials that a campaign stands for. A plan is stored in the run folder, so its fields are a format."""

from dataclasses import dataclass

from ibtestbed.campaign.expect import Expectation
from ibtestbed.fabric.topology import Cable, Topology
from ibtestbed.faults.base import Site

BASELINE = "baseline"


@dataclass(frozen=True)
class Job:
    """A workload and its transport, with every default filled in. Trials with equal jobs share baselines."""

    workload: str
    nodes: tuple[str, ...]
    steps: int
    batch_size: int
    learning_rate: float
    hang_limit_s: float
    path: str
    timeout_s: float


@dataclass(frozen=True)
class Variant:
    """One set of cables that a fault's target may turn out to be."""

    cables: tuple[Cable, ...]
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class PlannedFault:
    kind: str
    target: str
    at_s: float
    duration_s: float
    parameters: dict[str, float]
    host: str  # That of its first site.
    variants: tuple[Variant, ...]

    @property
    def sites(self) -> list[Site]:
        return [site for variant in self.variants for site in variant.sites]

    @property
    def cables(self) -> set[Cable]:
        """All that it may hit."""
        return {cable for variant in self.variants for cable in variant.cables}


@dataclass(frozen=True)
class Trial:
    id: str
    scenario: str
    repeat: int
    baseline_id: str
    job: Job
    faults: tuple[PlannedFault, ...]
    workload_seed: int
    fault_seed: int

    @property
    def is_baseline(self) -> bool:
        return self.id == self.baseline_id


@dataclass(frozen=True)
class Plan:
    name: str
    topology: Topology
    trials: tuple[Trial, ...]
    expectations: dict[str, tuple[Expectation, ...]]  # By scenario.
