"""Runs the same seeded scenarios on the twin and on real queue pairs, and writes docs/fidelity.md.

With an inventory it runs them on that cluster alone, and adds its column to those that are kept in fidelity.json.
"""

import argparse
import json
import math
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import fidelity_page

import ibtestbed
from ibtestbed.fabric.timers import budget_s
from ibtestbed.labs.emulation import holder
from ibtestbed.labs.provider import LabOptions
from ibtestbed.labs.registry import choose_cluster

KEPT = Path(__file__).with_suffix(".json")
PAGE = Path(__file__).parents[1] / "docs/fidelity.md"
KINDS = ("link_down", "link_flap", "packet_loss", "blackhole", "corruption", "link_down", "link_flap")
# A job must outlast its faults. Apart from their outages, the last of them ends 5 s after the first step.
JOB_S = 6.5
CLUSTER_STEPS = 100_000
_PACE_STEPS = 100

Scenario = dict[str, Any]


def draw(seed: int, count: int) -> list[Scenario]:
    """Strengths are even on a log scale, on both sides of where a job should die. None is thrown back."""
    draws = random.Random(seed)

    def between(low: float, high: float) -> float:
        return low * math.exp(draws.random() * math.log(high / low))

    scenarios = []
    for number in range(count):
        kind, timeout, retries = KINDS[number % len(KINDS)], 17 + int(2 * draws.random()), 3 + int(4 * draws.random())
        fault: dict[str, object] = {"kind": kind, "at": "1s"}
        if kind in ("link_down", "blackhole"):
            fault["duration"] = f"{budget_s(timeout, retries) * between(0.25, 3):.2f}s"
        elif kind == "link_flap":
            down_s = round(budget_s(timeout, retries) * between(0.25, 3), 2)
            fault |= {"down": f"{down_s}s", "up": "3s", "duration": f"{2 * down_s + 3:.2f}s"}
        else:  # An adapter can corrupt only what it sends.
            fault |= {"rate": f"{between(0.1, 90):.2g}%", "direction": "out", "duration": "4s"}
        scenarios.append({"name": f"{number + 1}", "ib_timeout": timeout, "retry_count": retries, "fault": fault})
    return scenarios


def campaign(file: Path, scenarios: Sequence[Scenario], nodes: Sequence[str], steps: int, path: str) -> Path:
    def timers(scenario: Scenario) -> dict[str, int]:
        return {key: scenario[key] for key in ("ib_timeout", "retry_count") if path == "verbs"}

    job = {"name": "collective", "operations": ["all_reduce"], "sizes": ["16KiB"], "steps": steps, "nodes": nodes}
    listed = [
        {"name": each["name"], "transport": timers(each), "faults": [each["fault"] | {"target": nodes[1]}]}
        for each in scenarios
    ]
    # Soft-RoCE cannot take the default of seven retries, even for a job that meets no fault.
    transport = {"path": path, "timeout": "60s", **timers({"ib_timeout": 18, "retry_count": 6})}
    file.write_text(json.dumps({"name": "fidelity", "workload": job, "transport": transport, "scenarios": listed}))
    return file


def is_whole(folder: Path) -> bool:
    summary = json.loads(file.read_text()) if (file := folder / "summary.json").exists() else None
    return bool(summary and len(summary["trials"]) == summary["trials_planned"])


def run(chosen: ibtestbed.Campaign, folder: Path) -> None:
    """An invalid trial only leaves a blank."""
    try:
        chosen.run(folder, resume=True)
    except ibtestbed.LabError:
        if not is_whole(folder):
            raise


def column(folder: Path, label: str) -> dict[str, Any]:
    trials = json.loads((folder / "summary.json").read_text())["trials"]
    results = {
        trial["scenario"]: {"outcome": trial["outcome"], "cause": trial["cause"], "stall_s": round(trial["stall_s"], 2)}
        for trial in trials
        if trial["faults"] and trial["valid"]
    }
    steps_s = sorted(trial["latency_s"]["p50"] for trial in trials if not trial["faults"])
    return {"label": label, "step_s": round(steps_s[len(steps_s) // 2], 4), "results": results}


@contextmanager
def guests() -> Iterator[None]:
    """Those that are up are taken to be provisioned."""

    def call(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "ibtestbed", *arguments], check=True)

    if holder.standing("vm"):
        yield
        return
    call("lab", "up", "--lab", "vm")
    try:
        call("provision", "--role", "rdma", "--role", "opensm", "--role", "ipoib")
        yield
    finally:
        call("lab", "down")


def on_cluster(scenarios: list[Scenario], inventory: str, steps: int, folder: Path) -> dict[str, Any]:
    """A kind that its adapters cannot produce is left blank."""
    nodes, possible = choose_cluster(LabOptions(inventory=[inventory]), print).cluster.lab().topology.compute[:2], []
    for kind in dict.fromkeys(KINDS):
        own = [each for each in scenarios if each["fault"]["kind"] == kind]
        try:
            ibtestbed.load_campaign(campaign(folder / "cluster.yml", own, nodes, steps, "verbs"), inventory=inventory)
            possible += own
        except ibtestbed.IbtestbedError as error:
            print(f"{kind} is left out: {error}", file=sys.stderr)
    if not possible:
        sys.exit("That cluster can run none of the scenarios.")
    file = campaign(folder / "cluster.yml", possible, nodes, steps, "verbs")
    run(ibtestbed.load_campaign(file, inventory=inventory), folder / "cluster")
    return column(folder / "cluster", Path(inventory).stem)


def run_in_lab(scenarios: list[Scenario], steps: int, lab: str, path: str, folder: Path) -> None:
    file = campaign(folder.with_suffix(".yml"), scenarios, ["node1", "node2"], steps, path)
    run(ibtestbed.load_campaign(file, lab=lab), folder)


def in_lab(scenarios: list[Scenario], lab: str, path: str, label: str, folder: Path) -> dict[str, Any]:
    """A guest's step is six times as long on one machine as on another, so a short job is timed first."""
    own, pace = folder / f"{lab}-{path}", folder / f"{lab}-{path}-pace"
    if not is_whole(own):
        with guests() if lab == "vm" else nullcontext():
            run_in_lab([], _PACE_STEPS, lab, path, pace)
            run_in_lab(scenarios, math.ceil(JOB_S / column(pace, label)["step_s"]), lab, path, own)
    return column(own, label)


def write_page() -> None:
    kept = json.loads(KEPT.read_text())
    PAGE.write_text(fidelity_page.render(kept, draw(kept["seed"], kept["count"])))
    print(f"Wrote {PAGE}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inventory", "-i")
    parser.add_argument("--steps", type=int, default=CLUSTER_STEPS, help="for the cluster: about 6 s of them")
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--count", type=int, default=28)
    parser.add_argument("--out", type=Path, help="for the runs; what is finished there is not run again")
    parser.add_argument("--page-only", action="store_true", help="measure nothing; write the page from what is kept")
    options = parser.parse_args()
    if options.page_only:
        write_page()
        return
    (folder := options.out or Path("runs", time.strftime("fidelity-%Y%m%d-%H%M%S"))).mkdir(parents=True, exist_ok=True)
    if options.inventory:
        kept = json.loads(KEPT.read_text())
        added = on_cluster(draw(kept["seed"], kept["count"]), options.inventory, options.steps, folder)
        kept["columns"][f"cluster {added['label']}"] = added
    else:
        scenarios = draw(options.seed, options.count)
        columns = {"vm": in_lab(scenarios, "vm", "verbs", "Soft-RoCE", folder)}
        with tempfile.TemporaryDirectory(prefix="ibtestbed-") as home:
            os.environ["IBTESTBED_HOME"] = home
            columns["twin"] = in_lab(scenarios, "twin", "verbs", "Twin, `verbs`", folder)
            columns["ip"] = in_lab(scenarios, "twin", "ip", "Twin, `ip`", folder)
        machine = f"{os.cpu_count()} {platform.machine()} cores"
        kept = {"seed": options.seed, "count": options.count, "machine": machine, "columns": columns}
    KEPT.write_text(json.dumps(kept, indent=1) + "\n")
    write_page()
    print(f"The runs are in {folder}.")


if __name__ == "__main__":
    main()
