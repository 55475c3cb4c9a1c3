"""A campaign's ``workload``: the settings of each program. Those left as None have the program's own default."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from ibtestbed.campaign import launch
from ibtestbed.errors import unknown
from ibtestbed.schema import MistakeError, Section
from ibtestbed.units import Bytes, Limit, PerSecond, Seconds, Share

MAX_STEPS = 1_000_000
MODELS = ("mlp", "cnn", "gpt")
_HEAD_WIDTH = 8

Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a NUL character")
    return text


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _above_zero(seconds: float) -> float:
    if not seconds:
        raise ValueError("it must be more than 0")
    return seconds


_Word = Annotated[str, AfterValidator(_no_nul)]
_Path = Annotated[_Word, Field(min_length=1)]
_Steps = Annotated[int, Field(ge=2, le=MAX_STEPS)]
_Time = Annotated[Seconds, AfterValidator(_above_zero)]


class Workload(Section):
    """A subclass's own fields are the job's settings."""

    takes_flips: ClassVar[bool] = True

    name: str
    nodes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None  # Every compute node.
    hang_limit: Limit | None = None  # The transport's timeout and ten seconds.
    folder: _Path | None = None  # The campaign's.

    def settings(self) -> dict[str, Any]:
        """As a run folder stores them."""
        own = ((name, value) for name, value in self if name not in Workload.model_fields and value is not None)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in own}

    def count(self) -> int | None:
        """Of its steps or requests, if that is known."""
        return None

    def files(self) -> list[str]:
        """That every node must have, in or relative to ``folder``."""
        return []

    def check(self, ranks: int) -> None:
        """What can be judged only once a scenario's keys have been laid over the campaign's."""

    def _refuse(self, why: str, *keys: str) -> None:
        if given := [key for key in keys if getattr(self, key) is not None]:
            raise MistakeError(f"{given[0]!r} {why}", given[0])


class Modelled(Workload):
    model: str = "mlp"
    width: Annotated[int, Field(ge=1, le=16_384)] | None = None
    depth: Annotated[int, Field(ge=1, le=1024)] | None = None
    data: _Path | None = None

    def files(self) -> list[str]:
        return [self.data] if self.data else []

    def _check_size(self, stages: int, shards: int) -> None:
        if self.width and self.width % (unit := shards * (_HEAD_WIDTH if self.model == "gpt" else 1)):
            raise MistakeError(f"width: {self.width} does not divide here; it must be a multiple of {unit}", "width")
        if self.depth and self.depth + 2 < stages:
            raise MistakeError(f"depth: {self.depth} leaves a node with no layer; the least is {stages - 2}", "depth")


class Train(Modelled):
    name: Literal["train"] = "train"
    model: Literal["mlp", "cnn", "gpt"] = "mlp"
    parallelism: Literal["ddp", "fsdp", "pipeline", "tensor"] = "ddp"
    steps: _Steps = 600
    batch_size: Annotated[int, Field(ge=1, le=4096)] | None = None  # For each rank.
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    evaluate_every: Annotated[int, Field(ge=1)] = 50
    target_accuracy: Share | None = None

    def count(self) -> int:
        return self.steps

    def check(self, ranks: int) -> None:
        self._check_size(*(ranks if self.parallelism == name else 1 for name in ("pipeline", "tensor")))


def _served(model: str) -> str:
    if model not in MODELS and not (re.fullmatch(r"[\w.-]+/[\w.-]+", model) or model.startswith(("/", "./", "../"))):
        raise ValueError(unknown("model", model, MODELS) + " A Hugging Face model is OWNER/NAME, or ./FOLDER")
    return model


class Infer(Modelled):
    name: Literal["infer"] = "infer"
    model: Annotated[_Path, AfterValidator(_served)] = "mlp"
    mode: Literal["pipeline", "replicas"] = "pipeline"
    rate: PerSecond | None = None
    duration: Limit = 20.0
    deadline: _Time | None = None
    tokens: Annotated[int, Field(ge=2, le=512)] | None = None
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    retry_after: _Time | None = None
    failover: bool | None = None

    def settings(self) -> dict[str, Any]:
        rate, deadline = (20.0, 0.5) if self.model in MODELS else (0.25, 5.0)
        return {"rate": rate, "deadline": deadline} | super().settings()

    def count(self) -> int:
        return math.ceil(round(float(self.settings()["rate"]) * self.duration, 6))

    def files(self) -> list[str]:
        return super().files() + [self.model] * self.model.startswith((".", "/"))

    def check(self, ranks: int) -> None:
        if self.model in MODELS:
            self._refuse("is only for a Hugging Face model", "tokens")
            self._check_size(ranks if self.mode == "pipeline" else 1, 1)
        else:
            self._refuse("is only for a built-in model", "width", "depth")
        if not 2 <= self.count() <= MAX_STEPS:
            raise MistakeError(f"'rate' and 'duration' must come to 2 to {MAX_STEPS:,} requests", "rate")


def _operations(value: Any) -> Any:
    return [each.replace("-", "_") if isinstance(each, str) else each for each in _as_list(value)]


class Collective(Workload):
    name: Literal["collective"] = "collective"
    operations: Annotated[tuple[Operation, ...], BeforeValidator(_operations), Field(min_length=1)] = (
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
    )
    sizes: Annotated[tuple[Bytes, ...], BeforeValidator(_as_list), Field(min_length=1, max_length=32)] = (4096, 65536)
    steps: _Steps = 200

    def count(self) -> int:
        return self.steps

    def check(self, ranks: int) -> None:
        if min(self.sizes) < 4 * ranks:
            raise MistakeError(f"sizes: the least on {ranks} nodes is {4 * ranks}B, a number for each", "sizes")
        if len(set(self.operations)) < len(self.operations):
            raise MistakeError("operations: one is there twice", "operations")


def _pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    if groups > 1:
        raise ValueError(f"{text!r} has {groups} groups; put one around the value, and write the others as (?:...)")
    return text


def _with_group(text: str) -> str:
    if not re.compile(text).groups:
        raise ValueError(f"{text!r} needs a group around the value, as in 'loss (\\S+)'")
    return text


_Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]
_ValuePattern = Annotated[_Pattern, AfterValidator(_with_group)]


class Patterns(Section):
    step: _Pattern | None = None
    samples: _ValuePattern | None = None
    loss: _ValuePattern | None = None
    accuracy: _ValuePattern | None = None
    weights_sha256: _ValuePattern | None = None


_LaunchLine = Annotated[
    tuple[_Word, ...], BeforeValidator(launch.read_command), Field(min_length=1), PlainSerializer(launch.write_command)
]


class Command(Workload):
    takes_flips: ClassVar = False

    name: Literal["command"] = "command"
    command: _LaunchLine | None = None
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], _Word] = Field(default_factory=dict)
    metrics: Patterns = Patterns()
    samples_per_step: Annotated[int, Field(ge=1)] = 1
    target_accuracy: Share | None = None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"metrics": self.metrics.model_dump(exclude_none=True)}

    def files(self) -> list[str]:
        words = self.command or ()
        scripts = (word for word in words if word.endswith(".py") and "=" not in word)
        return [".", *(word for word in words[:1] if "/" in word and "=" not in word), *list(scripts)[:1]]

    def check(self, ranks: int) -> None:
        if not self.command:
            raise MistakeError("missing key 'command', such as: torchrun train.py --epochs 3")
        if re.match(r"\w+=", self.command[0]):
            raise MistakeError(f"no shell reads the command, so put {self.command[0]} under 'env'", "command")
        if why := launch.contradiction(self.command, ranks, self.nodes or ()):
            raise MistakeError(f"command: {why}", "command")
        for name, value in self.env.items():
            if variable := launch.variable_in(value):
                advice = "write the value out, or set it within [sh, -c, '...']"
                raise MistakeError(f"{name}: no shell reads it, so {variable} is never expanded; {advice}", "env", name)


WORKLOADS: dict[str, type[Workload]] = {"train": Train, "infer": Infer, "collective": Collective, "command": Command}


def read_workload(data: Any) -> Workload:
    name = str(data.get("name") or "train").strip() if isinstance(data, dict) else "train"
    if name not in WORKLOADS:
        raise MistakeError(unknown("workload", name, WORKLOADS), "name")
    if not isinstance(data, dict):
        return Train.model_validate(data)
    for key in data.keys() - WORKLOADS[name].model_fields:
        if owners := [other for other, kind in WORKLOADS.items() if key in kind.model_fields]:
            raise MistakeError(f"{key!r} is a setting of the workload {' or '.join(owners)}, and not of {name}", key)
    return WORKLOADS[name].model_validate(data | {"name": name})
