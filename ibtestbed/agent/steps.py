"""Runs a fault's commands, and reads their effect back.

A step is a dictionary: ``site``, ``stage``, the commands ``inject``, ``revert`` and ``read``, and the patterns
``ready``, ``injected`` and ``reverted`` that the output of ``read`` must match before, during and after.
An injection has ``settle_s`` to show, and an undo ``patience_s``.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from typing import Any

from . import programs

Step = dict[str, Any]
_COMMAND_LIMIT_S = 10.0
_WANTED = {"ready": "healthy", "injected": "injected", "reverted": "healthy"}


class StepError(Exception):
    pass


def run(argv: list[str], seed: int | None = None) -> tuple[int, str]:
    """An armed command has a full path, and gets the system's PATH alone. Any other is looked for there first."""
    if argv[0].startswith("/"):
        env = programs.system_environment()
    else:
        env = {**os.environ, "PATH": f"{programs.system_path()}:{os.environ.get('PATH', os.defpath)}"}
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_COMMAND_LIMIT_S,
            env=env if seed is None else {**env, "IBTESTBED_SEED": str(seed)},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 127, str(error)
    return done.returncode, done.stdout.decode(errors="replace")


def must(argv: list[str], seed: int | None = None) -> str:
    code, output = run(argv, seed)
    if code:
        raise StepError(f"`{shlex.join(argv)}` exited {code}: {output.strip()[-300:]}")
    return output


def stages(steps: list[Step]) -> list[list[Step]]:
    """In the order for reverting."""
    return [[step for step in steps if step["stage"] == stage] for stage in sorted({step["stage"] for step in steps})]


def confirm(step: Step, state: str, patience_s: float, is_excused: Callable[[], bool]) -> str:
    """Read until the site is ``ready``, ``injected`` or ``reverted``, and return what was read."""
    deadline = time.monotonic() + patience_s
    pause_s = 0.002
    while True:
        code, output = run(step["read"])
        if (code == 0 and re.search(step[state], output)) or is_excused():
            return output
        if time.monotonic() > deadline:
            # A long answer is a table, of which no one line says much.
            said = f" (it read: {output.strip()})" if 0 < len(output.strip()) < 200 else ""
            raise StepError(f"{step['site']} did not read back as {_WANTED[state]}{said}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.2)
