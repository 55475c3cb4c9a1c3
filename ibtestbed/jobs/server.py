"""The workload ``server``: the user's HTTP server on every node but the first, which loads it open-loop."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from ibtestbed.errors import InputError
from ibtestbed.jobs import launchline
from ibtestbed.jobs.base import FilePath, Load, Pace, Program, Rank, Word, Workload, as_options
from ibtestbed.jobs.builtin import check_request_count
from ibtestbed.jobs.launchline import LaunchLine, Variables
from ibtestbed.jobs.output import LogOnly, Output
from ibtestbed.plan import Trial
from ibtestbed.records import Event
from ibtestbed.schema import MistakeError
from ibtestbed.units import Limit, PerSecond, Span

_MOST_RATE = 1000.0
_WARM_UP_S = 120.0


def _json_text(text: str) -> str:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error}); in YAML, put the whole of it in single quotes") from None
    return text


def _url_path(path: str) -> str:
    if not re.fullmatch(r"/[!-~]*", path):
        raise ValueError(f"{path!r} is not a URL's path, such as /v1/completions")
    return path


class Server(Workload):
    result_name: ClassVar = "answers"
    label_keys: ClassVar = ("model",)
    every_rank_reports: ClassVar = False
    stamps_its_lines: ClassVar = True
    can_restart: ClassVar = False
    refusal_code: ClassVar = 2

    name: Literal["server"] = "server"
    command: LaunchLine | None = None
    env: Variables = Field(default_factory=dict)
    port: Annotated[int, Field(ge=1, le=65_000)] = 8000
    ready_within: Limit = 180.0
    model: Word | None = None
    path: Annotated[str, AfterValidator(_url_path)] | None = None
    body: Annotated[Word, AfterValidator(_json_text)] | None = None
    data: FilePath | None = None
    tokens: Annotated[int, Field(ge=1, le=100_000)] | None = None
    rate: PerSecond = 1.0
    duration: Limit = 20.0
    deadline: Span = 5.0

    def check(self, ranks: int) -> None:
        if not self.command:
            raise MistakeError("missing key 'command', such as: vllm serve {model} --host {address} --port {port}")
        launchline.check_shell_habits(self.command, self.env)
        if self.tokens and (self.body or not self.model):
            raise MistakeError("'tokens' is for the request that a 'model' gets when there is no 'body'", "tokens")
        if self.ranks_per_node > 1 and not any("{port}" in word for word in (*self.command, *self.env.values())):
            raise MistakeError("a node's servers each need a port, so put {port} in the command", "ranks_per_node")
        if self.rate > _MOST_RATE:
            raise MistakeError(f"rate: the most is {_MOST_RATE:g}/s", "rate")
        check_request_count(self.load())

    def rank_hosts(self) -> list[str]:
        """Rank 0 makes the load, and each other rank is a server."""
        return super().rank_hosts()[self.ranks_per_node - 1 :]

    def vital_ranks(self) -> set[int]:
        return {0}

    def load(self) -> Load:
        return Load(self.rate, self.deadline, self.duration)

    def count(self) -> int:
        return self.load().count

    def files(self) -> list[str]:
        return [*launchline.files_named(self.command or ()), *([self.data] if self.data else [])]

    def needs_tcp(self) -> bool:
        return True

    def description(self) -> str:
        return f"server, {shlex.join(self.command or ())}, {self.count()} requests"

    def hub_models(self) -> set[str]:
        """A model that the command names. Any other is only what the server calls its own."""
        is_named = any(word in ("{model}", self.model) or "={model}" in word for word in self.command or ())
        return {self.model} if self.model and is_named and re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.model) else set()

    def probe(self) -> Program | None:
        return Program(["--check", *as_options(self._request())], "load") if self.data else None

    def program(self, rank: Rank) -> Program:
        job = rank.job
        if rank.number == 0:
            pace = {"rate": self.rate, "duration": self.duration, "deadline": self.deadline, "timeout": job.timeout_s}
            return Program(as_options(self._request() | pace | {"ready_within": self.ready_within}), "load")
        port = self.port + rank.local_number
        values = {"seed": rank.trial.workload_seed, "port": port, "model": self.model or ""}
        env: dict[str, object] = {"PYTHONUNBUFFERED": 1}
        if job.has_gpus and self.ranks_per_node > 1:
            env["CUDA_VISIBLE_DEVICES"] = rank.local_number
        env |= {name: launchline.filled(text, values) for name, text in self.env.items()}
        command = [launchline.filled(word, values) for word in self.command or ()]
        return Program([*as_options({"port": port, "ready_within": self.ready_within}), "--", *command], "serve", env)

    def _request(self) -> dict[str, Any]:
        return {key: value for key in ("model", "path", "body", "data", "tokens") if (value := getattr(self, key))}

    def output(self, rank: int) -> Output:
        return LogOnly(rank) if rank else Output(rank)

    def pace(self, trial: Trial, baseline_events: Callable[[], Sequence[Event]]) -> Pace:
        return Pace(trial.job.hang_limit_s + self.deadline, start_limit_s=self.ready_within + _WARM_UP_S)


def fetch_hub_model(model: str) -> None:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise InputError(f"{model} needs the optional packages: in a clone, pip install '.[hf]'") from None
    try:
        wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
        snapshot_download(model, allow_patterns=wanted, ignore_patterns="*/*")
    except Exception as error:  # Its errors have no common base.
        why = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot fetch {model} from Hugging Face. A folder begins with ./ or /. {why}") from None
