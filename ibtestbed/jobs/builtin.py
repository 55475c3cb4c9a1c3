"""The workloads whose programs ship in ``workloads/``. A setting that is None has the program's own default."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from ibtestbed.errors import InputError, unknown
from ibtestbed.jobs.base import FilePath, Load, Program, Rank, Workload
from ibtestbed.schema import MistakeError
from ibtestbed.units import Bytes, Limit, PerSecond, Share, Span

MAX_STEPS = 1_000_000
MODELS = ("mlp", "cnn", "gpt")
_HEAD_WIDTH = 8

Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _served(model: str) -> str:
    if model not in MODELS and not (re.fullmatch(r"[\w.-]+/[\w.-]+", model) or model.startswith(("/", "./", "../"))):
        raise ValueError(unknown("model", model, MODELS) + " A Hugging Face model is OWNER/NAME, or ./FOLDER")
    return model


def _operations(value: Any) -> Any:
    return [each.replace("-", "_") if isinstance(each, str) else each for each in _as_list(value)]


_Operations = Annotated[tuple[Operation, ...], BeforeValidator(_operations), Field(min_length=1)]
_Steps = Annotated[int, Field(ge=2, le=MAX_STEPS)]


class BuiltIn(Workload):
    """Its program is the module of its name, which takes each setting as an option."""

    stamps_its_lines: ClassVar = True
    takes_flips: ClassVar = True
    refusal_code: ClassVar = 2

    def program(self, rank: Rank) -> Program:
        job, lab = rank.job, rank.lab
        env: dict[str, object] = {}
        if not job.has_gpus:
            env["CUDA_VISIBLE_DEVICES"] = ""
        if lab.is_local:
            env["HF_HUB_OFFLINE"] = 1
        options = job.settings | {"seed": rank.trial.workload_seed, "timeout": job.timeout_s}
        options.pop("target_accuracy", None)  # Only the analysis uses it.
        if job.carrier == "pyverbs":
            place = lab.scope.host_ports[lab.topology.job_port(rank.host.name)].verbs
            options["verbs"] = ":".join(map(str, place))
            options |= {"ib_timeout": job.ib_timeout, "retry_count": job.retry_count}
        return Program([word for key, value in options.items() for word in _option(key, value)], self.name, env)


def _option(key: str, value: object) -> list[str]:
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    return [f"--{name}={value}"]


class WithModel(BuiltIn):
    model: str = "mlp"
    width: Annotated[int, Field(ge=1, le=16_384)] | None = None
    depth: Annotated[int, Field(ge=1, le=1024)] | None = None
    data: FilePath | None = None

    def files(self) -> list[str]:
        return [self.data] if self.data else []

    def _check_size(self, stages: int, shards: int) -> None:
        unit = shards * _HEAD_WIDTH if self.model == "gpt" else shards
        if self.width and self.width % unit:
            raise MistakeError(f"width: {self.width} does not divide here; it must be a multiple of {unit}", "width")
        if self.depth and self.depth + 2 < stages:
            raise MistakeError(f"depth: {self.depth} leaves a node with no layer; the least is {stages - 2}", "depth")


class Train(WithModel):
    label_keys: ClassVar = ("model", "parallelism")

    name: Literal["train"] = "train"
    model: Literal["mlp", "cnn", "gpt"] = "mlp"
    parallelism: Literal["ddp", "fsdp", "pipeline", "tensor"] = "ddp"
    steps: _Steps = 600
    batch_size: Annotated[int, Field(ge=1, le=4096)] | None = None  # This is for each rank.
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    evaluate_every: Annotated[int, Field(ge=1)] = 50
    target_accuracy: Share | None = None

    def check(self, ranks: int) -> None:
        stages = ranks if self.parallelism == "pipeline" else 1
        shards = ranks if self.parallelism == "tensor" else 1
        self._check_size(stages, shards)

    def count(self) -> int:
        return self.steps

    def runs_on_pyverbs(self) -> bool:
        return self.parallelism == "ddp"


class Infer(WithModel):
    unit: ClassVar = "request"
    result_name: ClassVar = "answers"
    label_keys: ClassVar = ("model", "mode")
    every_rank_reports: ClassVar = False

    name: Literal["infer"] = "infer"
    model: Annotated[FilePath, AfterValidator(_served)] = "mlp"
    mode: Literal["pipeline", "replicas"] = "pipeline"
    rate: PerSecond | None = None
    duration: Limit = 20.0
    deadline: Span | None = None
    tokens: Annotated[int, Field(ge=2, le=512)] | None = None
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    retry_after: Span | None = None
    failover: bool | None = None

    def settings(self) -> dict[str, Any]:
        load = self.load()
        return {"rate": load.rate_per_s, "deadline": load.deadline_s} | super().settings()

    def check(self, ranks: int) -> None:
        if self.model in MODELS:
            self._refuse("is only for a Hugging Face model", "tokens")
            self._check_size(ranks if self.mode == "pipeline" else 1, 1)
        else:
            self._refuse("is only for a built-in model", "width", "depth")
        if not 2 <= self.count() <= MAX_STEPS:
            raise MistakeError(f"'rate' and 'duration' must come to 2 to {MAX_STEPS:,} requests", "rate")

    def _refuse(self, why: str, *keys: str) -> None:
        if given := [key for key in keys if getattr(self, key) is not None]:
            raise MistakeError(f"{given[0]!r} {why}", given[0])

    def load(self) -> Load:
        rate, deadline = (20.0, 0.5) if self.model in MODELS else (0.25, 5.0)
        return Load(self.rate or rate, self.deadline or deadline, self.duration)

    def count(self) -> int:
        return math.ceil(round(self.load().rate_per_s * self.duration, 6))

    def files(self) -> list[str]:
        is_folder = self.model.startswith((".", "/"))
        return [*super().files(), self.model] if is_folder else super().files()

    def needs_tcp(self) -> bool:
        return self.mode == "replicas"

    def hub_models(self) -> set[str]:
        return {self.model} - {*MODELS, *self.files()}

    def vital_ranks(self) -> set[int]:
        """A router goes on without some of its replicas."""
        return {0} if self.mode == "replicas" else super().vital_ranks()

    def has_done_its_work(self, reported: int, restarts: int) -> bool:
        """A service that restarted never speaks of the requests that fell due meanwhile."""
        return reported == self.count() or restarts > 0


def fetch_hub_model(model: str) -> None:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise InputError(f"{model} needs the optional packages: in a clone, pip install '.[hf]'") from None
    try:
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"], ignore_patterns="*/*")
    except Exception as error:  # Its errors have no common base.
        why = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot fetch {model} from Hugging Face. A folder begins with ./ or /. {why}") from None


class Collective(BuiltIn):
    result_name: ClassVar = "results"

    name: Literal["collective"] = "collective"
    operations: _Operations = get_args(Operation)
    sizes: Annotated[tuple[Bytes, ...], BeforeValidator(_as_list), Field(min_length=1, max_length=32)] = (4096, 65536)
    steps: _Steps = 200

    def check(self, ranks: int) -> None:
        if min(self.sizes) < 4 * ranks:
            raise MistakeError(f"sizes: the least on {ranks} nodes is {4 * ranks}B, a number for each", "sizes")
        if len(set(self.operations)) < len(self.operations):
            raise MistakeError("operations: one is there twice", "operations")

    def count(self) -> int:
        return self.steps

    def runs_on_pyverbs(self) -> bool:
        return self.operations == ("all_reduce",)
