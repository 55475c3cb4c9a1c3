"""Lets overlapping faults share one thing, such as a port, and end in any order.

A step's ``holds`` names the thing. The latest fault to take it rules, and only the last to let go reverts it.
Once the session is over nobody holds anything, so every undo is run in full.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import steps
from .folder import Session, locked, write_json


class Holds:
    def __init__(self, session: Session, fault: str) -> None:
        self._session = session
        self._fault = fault

    def inject(self, step: steps.Step) -> None:
        with self._turn(step) as holders:
            holders.append({"fault": self._fault, "inject": step["inject"]})
            steps.must(step["inject"], step["seed"])

    def revert(self, step: steps.Step) -> None:
        with self._turn(step) as holders:
            ruling = holders[-1:]
            holders[:] = [each for each in holders if each["fault"] != self._fault]
            if not holders:
                steps.run(step["revert"])
            elif holders[-1]["inject"] != ruling[0]["inject"]:
                steps.run(holders[-1]["inject"])

    def is_anothers(self, step: steps.Step) -> bool:
        """Whether another fault has the thing, so that it need not read as healthy."""
        return any(each["fault"] != self._fault for each in self._holders(step))

    def is_overruled(self, step: steps.Step) -> bool:
        return any(each["inject"] != step["inject"] for each in self._holders(step)[-1:])

    def is_in_use(self, step: steps.Step) -> bool:
        """Whether another fault has the thing, or is still seeing it back to health."""
        for journal in self._session.folder.undo.glob("[!.]*.json") if step["holds"] else ():
            with contextlib.suppress(FileNotFoundError):
                entry = json.loads(journal.read_bytes())
                if entry["session"] == self._session.name and any(s["holds"] == step["holds"] for s in entry["steps"]):
                    return True
        return False

    def _file(self, step: steps.Step) -> Path:
        return self._session.path / f"{hashlib.sha256(step['holds'].encode()).hexdigest()[:16]}.holders"

    def _holders(self, step: steps.Step) -> list[dict[str, Any]]:
        is_held = step["holds"] and self._file(step).exists() and self._session.is_live()
        return list(json.loads(self._file(step).read_bytes())) if is_held else []

    @contextlib.contextmanager
    def _turn(self, step: steps.Step) -> Iterator[list[dict[str, Any]]]:
        if not (step["holds"] and self._session.is_live()):
            yield []
            return
        with locked(self._file(step).with_suffix(".lock")):
            holders = self._holders(step)
            try:
                yield holders
            finally:
                write_json(self._file(step), holders).close()
