"""Fires one armed fault on time."""

from __future__ import annotations

import json
import threading
import time
from typing import Any

from . import steps
from .folder import Session, sleep_until, wait_for, write_json

_PREPARE_S = 0.2
_CONFIRM_S = 3.0
_LATEST_S = 1.0


def fire(session: Session, order: dict[str, Any], cancelled: threading.Event) -> None:
    fault, at = order["fault"], order["at"]
    if cancelled.wait(max(0.0, at - _PREPARE_S - time.monotonic())):
        session.emit("fault", fault=fault, phase="skipped")
        return
    try:
        if (late_s := time.monotonic() - at) > _LATEST_S:
            raise steps.StepError(f"its order came {late_s:.1f} s late")
        if not wait_for(lambda: session.has("watchdog"), 1.0):
            raise steps.StepError("no watchdog was running")
        armed = json.loads((session.folder.armed / f"{order['armed']}.json").read_bytes())
        own = [step for step in armed if step["variant"] == order["variant"]]
        # A site that someone else has changed is left alone: its undo would not be ours to run.
        prior = {step["site"]: steps.confirm(step, "reverted", 1.0) for step in own}
        entry = {
            "session": session.name,
            "fault": fault,
            "deadline": at + order["duration_s"],
            "prior": prior,
            "steps": own,
        }
        journal = write_json(session.folder.undo / f"{fault}.json", entry, durable=True)
    except (OSError, steps.StepError) as error:
        session.emit("fault", fault=fault, phase="refused", detail=f"before the injection, {error}")
        return
    # The watchdog waits for the journal's lock, so that an undo never overtakes its injection.
    with journal:
        sleep_until(at)
        if cancelled.is_set() or not session.is_live():
            (session.folder.undo / f"{fault}.json").unlink(missing_ok=True)
            session.emit("fault", fault=fault, phase="skipped")
            return
        session.emit("fault", fault=fault, phase="started", mechanism=own[0]["mechanism"], emulated=own[0]["emulated"])
        try:
            _inject(session, fault, own)
        except steps.StepError as error:
            session.emit("fault", fault=fault, phase="ineffective", detail=str(error))
        else:
            session.emit("fault", fault=fault, phase="effective")


def _inject(session: Session, fault: str, own: list[steps.Step]) -> None:
    for stage in reversed(steps.stages(own)):
        for step in stage:
            if not session.is_live() or not (session.folder.undo / f"{fault}.json").exists():
                raise steps.StepError("the fault was called off during its injection")
            code, output = steps.run(step["inject"])
            if code:
                raise steps.StepError(f"`{' '.join(step['inject'])}` exited {code}: {output.strip()[-300:]}")
        for step in stage:
            steps.confirm(step, "injected", _CONFIRM_S)
