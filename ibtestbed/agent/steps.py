"""Runs a fault's commands, and reads their effect back.

A step is a dictionary: ``site``, ``stage``, the commands ``inject``, ``revert`` and ``read``, and the patterns
``injected`` and ``reverted`` that the output of ``read`` must match. An undo has ``patience_s`` to show.
"""

from __future__ import annotations

import re
import subprocess
import time
from typing import Any

Step = dict[str, Any]
_COMMAND_LIMIT_S = 10.0


class StepError(Exception):
    pass


def run(argv: list[str]) -> tuple[int, str]:
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_COMMAND_LIMIT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 127, str(error)
    return done.returncode, done.stdout.decode(errors="replace")


def stages(steps: list[Step]) -> list[list[Step]]:
    """In the order for reverting."""
    return [[step for step in steps if step["stage"] == stage] for stage in sorted({step["stage"] for step in steps})]


def confirm(step: Step, state: str, patience_s: float) -> str:
    """Read until the site is ``injected`` or ``reverted``, and return what was read."""
    deadline = time.monotonic() + patience_s
    pause_s = 0.002
    while True:
        code, output = run(step["read"])
        if code == 0 and re.search(step[state], output):
            return output
        if time.monotonic() > deadline:
            wanted = "healthy" if state == "reverted" else state
            raise StepError(f"{step['site']} did not read back as {wanted}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.2)
