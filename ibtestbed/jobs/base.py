"""What every workload has: its settings in a campaign, how a rank is launched, and how its progress is followed."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field

from ibtestbed.jobs.output import Output
from ibtestbed.nodes.hosts import Host, Lab
from ibtestbed.plan import Job, Trial
from ibtestbed.records import Event
from ibtestbed.schema import Section
from ibtestbed.units import Limit


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a NUL character")
    return text


Word = Annotated[str, AfterValidator(_no_nul)]
FilePath = Annotated[Word, Field(min_length=1)]


@dataclass(frozen=True)
class Rank:
    """One rank of a trial's job, about to be launched on a lab."""

    lab: Lab
    trial: Trial
    number: int
    token: str  # All the ranks of one launch share it, and it is hard to guess.

    @property
    def job(self) -> Job:
        return self.trial.job

    @property
    def host(self) -> Host:
        return self.lab.hosts[self.job.nodes[self.number]]

    @property
    def first_host(self) -> Host:
        """The host at which the ranks meet, over the management network."""
        return self.lab.hosts[self.job.nodes[0]]


@dataclass(frozen=True)
class Program:
    """What a rank runs. With a ``module``, ``argv`` is that Python module's arguments. Without, it is the command."""

    argv: Sequence[str]
    module: str | None = None
    env: Mapping[str, object] = field(default_factory=dict)
    scratch: str | None = None  # A folder that is made for the rank, and removed when it ends.


@dataclass(frozen=True)
class Load:
    """Requests that fall due at a steady rate, whether or not the earlier ones have been answered."""

    rate_per_s: float
    deadline_s: float
    duration_s: float


@dataclass(frozen=True)
class Pace:
    """What the engine may expect of a job's progress."""

    silence_limit_s: float  # A job that reports nothing for this long has hung.
    reports_steps: bool = True  # If not, its launch stands for its first step.


class Workload(Section):
    """A subclass's own fields are its keys in a campaign, and the job's settings in a run folder."""

    unit: ClassVar[str] = "step"
    result_name: ClassVar[str] = "final weights"  # What the report calls that which it computes.
    label_keys: ClassVar[tuple[str, ...]] = ()  # The settings that tell one kind of its work from another.
    # The user's program chooses its own seed and timeouts, may skip steps in its reports, and may shard its weights.
    is_users_program: ClassVar[bool] = False
    every_rank_reports: ClassVar[bool] = True  # A step is finished once all have reported it, and not the first.
    stamps_its_lines: ClassVar[bool] = False  # Each of its reports has `clock_s`, from `time.monotonic()`.
    takes_flips: ClassVar[bool] = False  # It flips bits in what it sends when `silent_corruption` asks.
    refusal_code: ClassVar[int | None] = None  # The exit code that says that its settings or its data are wrong.

    name: str
    nodes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None  # By default, every compute node.
    hang_limit: Limit | None = None  # By default, the transport's timeout and ten seconds.
    folder: FilePath | None = None  # By default, the campaign's.

    @classmethod
    def of(cls, job: Job) -> Self:
        """Rebuild the workload from a job's settings, which were checked when it was planned."""
        return cls.model_construct(name=job.workload, nodes=job.nodes, **job.settings)

    def settings(self) -> dict[str, Any]:
        """The workload's own fields, as a run folder stores them."""
        return self.own_fields(Workload)

    def check(self, ranks: int) -> None:
        """Raise MistakeError for what can be judged only once a scenario's keys are laid over the campaign's."""

    def count(self) -> int | None:
        """The number of its steps or requests, if that is known beforehand."""
        return None

    def files(self) -> list[str]:
        """The files that every node must have, in ``folder`` or relative to it."""
        return []

    def load(self) -> Load | None:
        """The load that it is put under, if it serves requests."""
        return None

    def needs_tcp(self) -> bool:
        """Whether its ranks can talk only over the path ``ip``."""
        return False

    def runs_on_pyverbs(self) -> bool:
        """Whether real queue pairs can carry it where there is no GPU."""
        return False

    def accuracy_target(self) -> float | None:
        """The accuracy to which its time is measured: its setting ``target_accuracy``, if it has one."""
        return self.settings().get("target_accuracy")

    def description(self) -> str:
        kinds = [str(getattr(self, key)) for key in self.label_keys]
        length = [f"{self.count()} {self.unit}s"] if self.count() else []
        return ", ".join([self.name, *kinds, *length])

    def hub_models(self) -> set[str]:
        """The models that its ranks load from Hugging Face."""
        return set()

    @abstractmethod
    def program(self, rank: Rank) -> Program:
        """Its ``env`` is laid over the variables that say where the ranks meet and which network they use."""

    def output(self, rank: int) -> Output:
        """The reader of what one rank prints."""
        return Output(rank)

    def pace(self, trial: Trial, baseline_events: Callable[[], Sequence[Event]]) -> Pace:
        """``baseline_events`` reads the record of the trial's baseline, which is empty if there is none yet."""
        return Pace(trial.job.hang_limit_s)

    def vital_ranks(self) -> set[int]:
        """The ranks that the job cannot do without. It is over when they have all exited, and dead if one fails."""
        return set(range(len(self.nodes or ())))

    def has_done_its_work(self, reported: int, restarts: int) -> bool:
        """Whether a job whose ranks ended well is complete, having reported so many steps or requests."""
        return self.count() in (None, reported)
