"""Hides the values of a workload's ``env`` that may be secret. Only the job itself is given them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ibtestbed.plan import Job, Plan, Trial

_PLACEHOLDER = re.compile(r"<hidden( \d+)?>")
_SWITCH = re.compile(r"(true|false|yes|no|on|off|[01]|\{(seed|port|address|model)\})?", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"-?\d{1,4}(\.\d{1,6})?(e[-+]?\d{1,2})?", re.IGNORECASE)
_CREDENTIAL = re.compile(
    r"TOKEN(?!S|IZER)|SECRET|PASS|PW|KEY|AUTH|CRED|PRIVATE|COOKIE|SESSION|SALT|CODE|LICEN[CS]E|(^|_)(PIN|OTP)(_|$)",
    re.IGNORECASE,
)
_TUNING = re.compile(r"(NCCL|RCCL|GLOO|UCX|UCC|FI|OMPI_MCA|TORCH|PYTORCH|CUDA|CUBLAS|CUDNN|OMP|MKL|OPENBLAS|KMP)_\w+")
# Short words with separators between them, as in `=mlx5_0:1,mlx5_1:1`. A token has a longer word, and a URL has `/`.
_TUNING_VALUE = re.compile(r"[=^:]*([A-Za-z0-9]{1,15}([-_.,:= ]+|$)){1,32}")
_SHORTEST_MASKED = 6  # A shorter value would match a job's ordinary words.


def is_placeholder(value: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(value))


def may_be_secret(name: str, value: str) -> bool:
    """Any value may be, except a switch, a field such as ``{seed}``, a small number, and a known library's tuning."""
    if is_placeholder(value) or _SWITCH.fullmatch(value):
        return False
    if _CREDENTIAL.search(name):
        return True
    return not (_SMALL_NUMBER.fullmatch(value) or (_TUNING.fullmatch(name) and _TUNING_VALUE.fullmatch(value)))


def env_of(job: Job) -> dict[str, str]:
    return dict(job.settings.get("env", {}))


class Secrets:
    """Remembers each value that it hides.

    A variable's first value becomes ``<hidden>``, and its second ``<hidden 2>``, so that unlike jobs stay unlike.
    """

    def __init__(self) -> None:
        self._placeholders: dict[str, dict[str, str]] = {}  # By the variable's name, and then by its value.
        self._values: dict[tuple[str, str], str] = {}  # By name and placeholder.

    def hide(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: self._hide(name, value) if may_be_secret(name, value) else value for name, value in env.items()}

    def _hide(self, name: str, value: str) -> str:
        known = self._placeholders.setdefault(name, {})
        if value not in known:
            known[value] = f"<hidden {len(known) + 1}>" if known else "<hidden>"
            self._values[name, known[value]] = value
        return known[value]

    def hide_typed(self, typed: Any) -> Any:
        """An ``env`` as a campaign has it, which may be a sweep."""
        if isinstance(typed.get("sweep"), list):
            return {"sweep": [self.hide_typed(each) for each in typed["sweep"]]}
        return self.hide({name.strip(): value.strip() for name, value in typed.items()})

    def hide_job(self, job: Job) -> Job:
        return _with_env(job, self.hide(env_of(job))) if env_of(job) else job

    def hide_trial(self, trial: Trial) -> Trial:
        """A run folder may hold a trial with its values in the clear, both in its job and in its sweep's label."""
        job = self.hide_job(trial.job)
        if job == trial.job:
            return trial
        env = env_of(trial.job)
        params = {
            key: self._hide_label(value, env) if isinstance(value, str) else value
            for key, value in trial.params.items()
        }
        search = trial.search and self._hide_label(trial.search, env)
        return replace(trial, job=job, params=params, point=self._hide_label(trial.point, env), search=search)

    def hide_plan(self, plan: Plan) -> Plan:
        trials = tuple(map(self.hide_trial, plan.trials))
        titles = {clear.search: hidden.search for clear, hidden in zip(plan.trials, trials, strict=True)}
        searches = tuple(replace(each, title=titles.get(each.title) or each.title) for each in plan.searches)
        return replace(plan, trials=trials, searches=searches)

    def _hide_label(self, label: str, env: Mapping[str, str]) -> str:
        for name, shown in self.hide(env).items():
            label = label.replace(f"{name} {env[name]}", f"{name} {shown}")
        return label

    def reveal(self, trial: Trial) -> Trial:
        """The trial as it is launched. Its labels stay hidden."""
        env = {name: self._values.get((name, shown), shown) for name, shown in env_of(trial.job).items()}
        return replace(trial, job=_with_env(trial.job, env)) if env else trial

    def behind(self, plan: Plan) -> dict[tuple[str, str], str]:
        """The values that it knows of those that the plan hides, by name and placeholder."""
        shown = {item for trial in plan.trials for item in env_of(trial.job).items()}
        return {item: self._values[item] for item in sorted(shown & self._values.keys())}


class Mask:
    """Puts ``${NAME}`` in the place of each secret value of a job that was revealed, in what that job printed."""

    def __init__(self, job: Job) -> None:
        secret = [(name, value) for name, value in env_of(job).items() if may_be_secret(name, value)]
        lines = [(line.strip(), name) for name, value in secret for line in value.splitlines()]
        self._names = {line: name for line, name in lines if len(line) >= _SHORTEST_MASKED}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))

    def __bool__(self) -> bool:
        return bool(self._names)

    def apply(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"${{{self._names[found[0]]}}}", text) if self else text

    def apply_to_excerpt(self, text: str) -> str:
        """An excerpt may end in the middle of a value."""
        text = self.apply(text)
        for line, name in self._names.items():
            start = text.rfind(line[:_SHORTEST_MASKED])
            if start >= 0 and line.startswith(text[start:]):
                return f"{text[:start]}${{{name}}}"
        return text


def _with_env(job: Job, env: Mapping[str, str]) -> Job:
    return replace(job, settings=job.settings | {"env": env})
