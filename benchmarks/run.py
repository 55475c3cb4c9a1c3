"""Measures the testbed itself, under the training load, beside a plain ansible-runner playbook.

One campaign fires many short faults. A second, with no faults, is the load under which the plain playbook
is called at its planned time to run the same ``ibportstate`` command.

The arguments may name some of the parts: start, memory, faults, schedules, step. With none, all are measured.
"""

import json
import os
import subprocess
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import overhead
import psutil
import schedules
from driver import Row, ibtestbed, measure_parts, start_run, sweeping_twin, under_load

from ibtestbed.nodes.ansible import Ansible
from ibtestbed.nodes.hosts import Lab
from ibtestbed.records import StepFinished, TrialEnded
from ibtestbed.store.runfolder import RunFolder

TWIN_STARTS, PLAIN_SHOTS, REPEATS, FAULTS_A_TRIAL = 5, 15, 5, 5
SCENARIOS: dict[str, dict[str, str]] = {
    "uplink": {"kind": "link_down", "target": "leaf1:6"},
    "host": {"kind": "link_down", "target": "node1"},
    "busiest": {"kind": "link_down", "target": "busiest"},
    "loss": {"kind": "packet_loss", "target": "node1", "rate": "1%"},
}


def twin_up_s() -> float:
    """The whole of `lab up`, with InfluxDB: the slowest of several."""
    times = []
    for _ in range(TWIN_STARTS):
        began = time.monotonic()
        assert ibtestbed("lab", "up").wait() == 0
        times.append(time.monotonic() - began)
        ibtestbed("lab", "down").wait()
    return max(times)


def peak_megabytes(run: "subprocess.Popen[bytes]") -> float:
    """Proportional set size, which counts a shared page once, of all that the run starts but the workload."""
    controller = psutil.Process(run.pid)
    peak = 0
    while run.poll() is None:
        total = 0
        for process in [controller, *controller.children(recursive=True)]:
            try:
                if not any(word.endswith("workloads.pyz") for word in process.cmdline()):
                    total += process.memory_full_info().pss
            except psutil.Error:
                continue
        peak = max(peak, total)
        time.sleep(0.1)
    return peak / 1e6


def scenarios(faults_a_trial: int) -> list[dict[str, object]]:
    times = [{"at": f"{1 + 1.3 * number:.1f}s", "duration": "300ms"} for number in range(faults_a_trial)]
    return [{"name": name, "faults": [fault | when for when in times]} for name, fault in SCENARIOS.items()]


def fire_faults(folder: Path) -> list[dict[str, Any]]:
    # An attempt that was given up would count as time between trials.
    with sweeping_twin(), patch.dict(os.environ, IBTESTBED_RERUNS="0"):
        assert start_run(folder, 280, repeats=REPEATS, scenarios=scenarios(FAULTS_A_TRIAL)).wait() == 0
    trials = json.loads((folder / "summary.json").read_bytes())["trials"]
    return [fault for trial in trials for fault in trial["faults"] if fault["started_s"] is not None]


def trial_overheads_s(folder: RunFolder) -> list[float]:
    """From one trial's end to the next one's, less the time from its first step to its last."""
    spans = []
    for record in folder.trials(folder.info()):
        steps = [event.t for event in record.events if isinstance(event, StepFinished)]
        ended = next(event.t for event in record.events if isinstance(event, TrialEnded))
        spans.append((ended, max(steps) - min(steps)))
    # Trials are run in a shuffled order.
    return [end - before - stepping for (before, _), (end, stepping) in pairwise(sorted(spans))]


def plain_playbook_s(lab: Lab, log: Path) -> tuple[list[float], list[float]]:
    """How late the command starts, and how late a second task has read its effect back."""
    port = "-D 0,1,1 6"
    tasks = [
        {"shell": f"date +%s.%N; ibportstate {port} disable >/dev/null"},
        {"shell": "until smpquery -D portinfo 0,1,1 6 | grep -q '^LinkState:.*Down'; do :; done; date +%s.%N"},
        {"command": f"ibportstate {port} on"},
    ]
    started, confirmed = [], []
    for _ in range(PLAIN_SHOTS):
        planned = time.time()
        results = Ansible(lab.inventory, log).play([{"hosts": "sm1", "gather_facts": False, "tasks": tasks}], {})
        started.append(float(results[0][1]["stdout"]) - planned)
        confirmed.append(float(results[1][1]["stdout"]) - planned)
    return started, confirmed


def p99_ms(seconds: list[float]) -> float:
    return float(np.percentile(np.abs(seconds), 99)) * 1000


def row(measure: str, own: float, unit: str, limit: float, plain: float = 0, least_ratio: float = 0) -> Row:
    """A figure that must be within its limit, and at least ``least_ratio`` times better than the plain one."""
    peer = (f"{plain:,.0f} {unit}", f"{plain / own:,.0f}x") if plain else ("", "")
    target = f"{limit} {unit}" + (f", {least_ratio}x" if least_ratio else "")
    return measure, f"{own:.3g} {unit}", *peer, target, own <= limit and plain >= least_ratio * own


def measure_start(work: Path) -> list[Row]:
    return [row("twin up, slowest", twin_up_s(), "s", 3)]


def measure_memory(work: Path) -> list[Row]:
    """Memory has a run of its own, because the sampling would disturb the timing."""
    sampled = start_run(work / "memory", 150, scenarios=scenarios(1))
    memory = peak_megabytes(sampled)
    assert sampled.returncode == 0
    return [row("peak memory, workload aside", memory, "MB", 500)]


def measure_faults(work: Path) -> list[Row]:
    faults = fire_faults(work / "faults")
    overhead_s = max(trial_overheads_s(RunFolder(work / "faults")))
    with under_load(work / "faults-load") as lab:
        plain_start, plain_confirm = map(p99_ms, plain_playbook_s(lab, work / "plain.log"))
    print(f"{len(faults)} faults, {PLAIN_SHOTS} plain playbooks.")
    start = p99_ms([fault["started_s"] - fault["planned_s"] for fault in faults])
    confirm = p99_ms([fault["effective_s"] - fault["planned_s"] for fault in faults])
    return [
        row("start against planned time, p99", start, "ms", 10, plain_start, least_ratio=100),
        row("planned time to confirmed effect, p99", confirm, "ms", 100, plain_confirm),
        row("a trial beyond its steps, slowest", overhead_s, "s", 3),
    ]


def measure_schedules(work: Path) -> list[Row]:
    spreads, drift_s = schedules.own(work / "schedules")
    with under_load(work / "schedules-load") as lab:
        plain_spreads, plain_drift_s = schedules.plain(lab, work / "plain.log")
    return [
        row("spread of four nodes' starts, p99", p99_ms(spreads), "ms", 10, p99_ms(plain_spreads)),
        row("drift of a flap of 100 cycles", 1000 * drift_s, "ms", 1, 1000 * plain_drift_s),
    ]


def measure_step(work: Path) -> list[Row]:
    own_s, plain_s = overhead.measure(work / "overhead")
    extra = own_s / plain_s - 1
    own, plain = f"{1000 * own_s:.2f} ms", f"{1000 * plain_s:.2f} ms"
    return [("a training step", own, plain, f"{extra:+.1%}", "under +2%", extra < 0.02)]


PARTS = {
    "start": measure_start,
    "memory": measure_memory,
    "faults": measure_faults,
    "schedules": measure_schedules,
    "step": measure_step,
}


if __name__ == "__main__":
    measure_parts(PARTS, "Plain")
