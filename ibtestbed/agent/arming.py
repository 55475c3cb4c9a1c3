"""Checks the steps that the faults' playbooks wrote, and keeps them until the controller names the time."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from . import guard, programs
from .folder import Folder, flush, write_json
from .steps import Step, StepError

COMMANDS, _PATTERNS = ("inject", "revert", "read"), ("injected", "reverted", "ready")
_OPTIONAL = {"emulated": False, "holds": "", "recheck": False, "programs": []}
_OTHERS = ("mechanism", "settle_s", "fault", "variant", "stage", "site", "patience_s", "slowness")


def complete(written: Step) -> Step:
    """With its defaults, and every word as text."""
    step = {**_OPTIONAL, "ready": written.get("reverted"), "settle_s": 3 * written["slowness"], **written}
    if strange := sorted(step.keys() - {*COMMANDS, *_PATTERNS, *_OPTIONAL, *_OTHERS}):
        raise StepError(f"the step has an unknown key {strange[0]!r}")
    for key in COMMANDS:
        words = step.get(key)
        if not (isinstance(words, list) and words and all(type(word) in (str, int, float) for word in words)):
            raise StepError(
                f"{key!r} must be a list of words, with quotes around any such as on or true, not {words!r}"
            )
        step[key] = list(map(str, words))
    for key in _PATTERNS:
        try:
            re.compile(step[key])
        except (re.error, TypeError, KeyError):
            raise StepError(f"{key!r} must be a regular expression, not {step.get(key)!r}") from None
    if type(step["settle_s"]) not in (int, float):
        raise StepError(f"'settle_s' must be a number of seconds, not {step['settle_s']!r}")
    if not (isinstance(step["programs"], list) and all(type(name) is str for name in step["programs"])):
        raise StepError(f"'programs' must be a list of names, not {step['programs']!r}")
    return {**step, "holds": str(step["holds"]), "mechanism": str(step["mechanism"])}


def _with_full_paths(step: Step, locate: Callable[[str], str]) -> Step:
    """Each command's first word becomes a full path, and so does any word that the step lists as a program."""
    located = dict(step)
    for key in COMMANDS:
        first, *others = step[key]
        try:
            located[key] = [locate(first), *(locate(word) if word in step["programs"] else word for word in others)]
        except ValueError as error:
            raise StepError(str(error)) from None
    return located


def arm(folder: Folder, written: list[Step], manager: str) -> None:
    faults: dict[str, list[Step]] = {}
    locate = functools.cache(programs.locate)
    for step in map(complete, written):
        faults.setdefault(step["fault"], []).append(_with_full_paths(step, locate))
    for name, own in faults.items():
        write_json(folder.armed / f"{name}.json", own).close()
    guard.replay_at_boot(manager, folder)
    if manager != "none":  # A fault may cut this node's power, and the next trial needs them still.
        for path in (*(folder.armed / f"{name}.json" for name in faults), folder.armed):
            flush(path)
