"""Measures each protection under the training load: what a fault costs with it, and what it costs with no fault."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from driver import Row, ibtestbed, measure_parts, start_run, sweeping_twin
from paired_steps import Side, mean_steps_s

from ibtestbed.analysis.effects import paired_test
from ibtestbed.analysis.run import analyse
from ibtestbed.analysis.summary import TrialSummary
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.labs.twin import provider
from ibtestbed.nodes.hosts import Lab
from ibtestbed.store.runfolder import RunFolder

FAULTS_A_TRIAL, PAIRS, INTERVAL_S, QUIET_STEPS, IDLE_S = 30, 12, 10, 22_500, 20
ELASTIC_STEPS = 7000  # On a quick machine, a job of under 6,300 ends before its last fault.


def run(folder: Path, steps: int, **campaign: object) -> tuple[list[TrialSummary], list[Timeline]]:
    with sweeping_twin():
        assert start_run(folder, steps, **campaign).wait() == 0
    info = RunFolder(folder).info()
    timelines = [Timeline(record, info.plan.topology) for record in RunFolder(folder).trials(info)]
    return analyse(RunFolder(folder)).trials, timelines


def stalls_s(timeline: Timeline) -> list[tuple[str, float]]:
    """Each fault's kind, with the longest gap between steps from its start until a second after."""
    ends, gaps = timeline.progress.finished_s, timeline.progress.step_times_s
    starts = [(fault.plan.kind, fault.phases_s["started"]) for fault in timeline.faults if fault.is_under_job]
    return [(kind, gaps[(ends > at_s) & (ends - gaps < at_s + 1)].max()) for kind, at_s in starts]


def stalls(work: Path) -> list[Row]:
    """The hold-down is shortened, so that the job is back on its first port for each fault."""
    when = {"at": "1s", "every": "2s", "count": FAULTS_A_TRIAL, "duration": "600ms"}
    targets_ms = {"link_down": 30, "blackhole": 80}
    scenarios = [
        {"name": f"{kind} {host}", "faults": [{"kind": kind, "target": f"{host}:1", **when}]}
        for kind in targets_ms
        for host in ("node1", "node4")
    ]
    _, timelines = run(work / "stalls", 2300, scenarios=scenarios, protection={"failover": {"hold_down": "500ms"}})
    usual_s = float(np.median(timelines[0].progress.step_times_s))
    lost = [(kind, 1000 * (stall_s - usual_s)) for timeline in timelines for kind, stall_s in stalls_s(timeline)]
    rows = []
    for kind, target_ms in targets_ms.items():
        p50, p95 = np.percentile([lost_ms for own, lost_ms in lost if own == kind], [50, 95])
        figure = f"{p50:.0f} ms, {p95:.0f} ms"
        rows.append((f"time lost to a {kind}, median and p95", figure, "", "", f"{target_ms} ms", p50 <= target_ms))
    return rows


def time_lost(work: Path) -> list[Row]:
    """The failure comes halfway between two checkpoints."""
    faults = [{"kind": "blackhole", "target": "node1:1", "at": f"{1.5 * INTERVAL_S}s", "duration": "10s"}]
    protection = {"sweep": [{"checkpoint": {"interval": f"{INTERVAL_S}s"}}, "failover"]}
    scenarios = [{"name": "cut", "faults": faults}]
    trials, _ = run(work / "lost", 640, scenarios=scenarios, protection=protection, transport={"timeout": "5s"})
    rival, own = ((trial.stall_s or 0) - (trial.latency_s.p50 or 0) for trial in trials if trial.faults)
    return [
        ("time lost to one failure", f"{own:.3f} s", f"{rival:.1f} s", f"{rival / own:.0f}x", "50x", rival > 50 * own)
    ]


@contextmanager
def failing_over(*options: str) -> Iterator[tuple[Lab, list[psutil.Process]]]:
    """A twin that keeps failover running, and the process of each host's failover."""
    assert ibtestbed("lab", "up", "--failover", *options).wait() == 0
    try:
        lab = provider.find()
        assert lab
        home = os.environ["IBTESTBED_HOME"]
        named = (each for each in psutil.process_iter(["cmdline"]) if "failover.py" in " ".join(each.info["cmdline"]))
        services = [each for each in named if each.environ().get("IBTESTBED_HOME") == home]
        assert len(services) == len(lab.topology.compute)
        yield lab, services
    finally:
        ibtestbed("lab", "down").wait()


def step_cost(work: Path, lab: Lab, protection: str, side: Side, target: float) -> Row:
    """The interval is over pairs of jobs, and not their turns, since a job may be quicker than another throughout."""
    pairs = [mean_steps_s(lab, Side(), side, work / f"{protection}-{number}") for number in range(PAIRS)]
    test = paired_test([math.log(own / bare) for bare, own in pairs], 0.0001)
    mean, low, high = (math.expm1(each or 0.0) for each in (test.mean, test.low, test.high))
    bare_ms, own_ms = 1000 * np.mean(pairs, axis=0)
    figures = f"{own_ms:.2f} ms", f"{bare_ms:.2f} ms", f"{mean:+.2%} ({low:+.2%} to {high:+.2%})"
    return f"a step under {protection}", *figures, f"{target:+.0%}", high <= target


def cost(work: Path) -> list[Row]:
    with failing_over() as (lab, services):
        return [step_cost(work, lab, "failover", Side("ibjob0", services=services), 0.01)]


def idle_cost(hosts: int) -> tuple[float, float]:
    """The share of a core and the packets a second that one host's failover takes, as the mean over the hosts."""
    with failing_over(f"--topology=rail-optimised:{hosts}x2") as (_, services):

        def totals() -> tuple[float, float, float]:
            used_ns = sum(int(Path(f"/proc/{each.pid}/schedstat").read_text().split()[0]) for each in services)
            tables = (Path(f"/proc/{each.pid}/net/dev").read_text().splitlines() for each in services)
            ports = [line.split() for table in tables for line in table if line.split()[0] in ("ib0:", "ib1:")]
            return time.monotonic(), used_ns / 1e9, sum(int(port[2]) + int(port[10]) for port in ports)

        before = totals()
        time.sleep(IDLE_S)
        span_s, used_s, packets = np.subtract(totals(), before)
        return used_s / span_s / hosts, packets / span_s / hosts


def scale(work: Path) -> list[Row]:
    (few_cores, few_packets), (cores, packets) = idle_cost(8), idle_cost(48)
    figures = [
        ("a host's share of a core", f"{cores:.2%}", f"{few_cores:.2%}", cores / few_cores),
        ("its packets a second", f"{packets:.0f}", f"{few_packets:.0f}", packets / few_packets),
    ]
    return [
        (f"{name}, 48 hosts and 8", own, few, f"{ratio:.2f}x", "1.2x", ratio <= 1.2)
        for name, own, few, ratio in figures
    ]


def drain(work: Path) -> list[Row]:
    faults = [
        {"kind": "drain", "target": "leaf1", "at": "3s", "duration": "12s"},
        {"kind": "switch_down", "target": "leaf1", "at": "6s", "duration": "5s"},
    ]
    trials, _ = run(work / "drain", 1000, scenarios=[{"name": "leaf", "faults": faults}], protection="failover")
    base, own = (1000 * (trial.latency_s.p99 or 0) for trial in trials)
    timeouts = trials[1].retransmission_timeouts
    return [
        (
            "p99 step through a leaf's maintenance",
            f"{own:.1f} ms",
            f"{base:.1f} ms",
            f"{own / base - 1:+.0%}",
            "+20%",
            own < 1.2 * base,
        ),
        ("retransmission timeouts in it", str(timeouts), "", "", "0", timeouts == 0),
    ]


def quiet(work: Path) -> list[Row]:
    [trial], _ = run(work / "quiet", QUIET_STEPS, protection="failover")
    wrong = trial.failovers + len(trial.no_path_s)
    return [
        (f"false failovers in {trial.duration_s / 60:.1f} minutes", str(wrong), "", "", "0", not wrong),
        ("findings of the detectors in that time", str(len(trial.detections)), "", "", "0", not trial.detections),
    ]


def elastic(work: Path) -> list[Row]:
    """A hundred faults in a row, on every host in turn: kills, cuts that are silent, and cuts that are not."""
    kinds = itertools.cycle([("node_down", ""), ("blackhole", ":1"), ("link_down", ":1")])
    faults = [
        {"kind": kind, "target": f"node{number % 4 + 1}{port}", "at": f"{1 + 2.5 * number}s", "duration": "800ms"}
        for number, (kind, port) in zip(range(100), kinds, strict=False)
    ]
    scenarios = [{"name": "faults", "faults": faults}]
    (_, trial), (_, timeline) = run(work / "elastic", ELASTIC_STEPS, scenarios=scenarios, protection="elastic")
    stalls_ms = [1000 * stall_s for _, stall_s in stalls_s(timeline)]
    longest_ms, hashes = 1000 * (trial.stall_s or math.inf), [each.weights_sha256 for each in timeline.weights]
    are_equal = trial.valid and len(stalls_ms) == len(faults) and hashes == hashes[:1] * 4
    stall = f"{median(stalls_ms):.0f} ms, {longest_ms:.0f} ms"
    return [
        ("stall under elastic, median and longest", stall, "", "", "1,000 ms", longest_ms < 1000),
        (
            f"replicas' weights after {len(stalls_ms)} faults",
            f"{len(set(hashes))} distinct",
            trial.integrity or "",
            "",
            "1",
            are_equal,
        ),
    ]


def checksum(work: Path) -> list[Row]:
    flips = [{"kind": "silent_corruption", "target": "node2", "rate": "0.01%", "at": "1s", "duration": "1h"}]
    scenarios = [{"name": "flips", "faults": flips}]
    trials, _ = run(work / "flips", 300, scenarios=scenarios, protection={"sweep": ["none", "checksum"]})
    _, bare, usual, own = (trial.accuracy or 0.0 for trial in trials)
    accuracy = ("accuracy under flips", f"{own:.1%}", f"baseline {usual:.1%}, none {bare:.1%}", "", "0.5 points")
    return [(*accuracy, usual - own <= 0.005)]


def checksum_cost(work: Path) -> list[Row]:
    with sweeping_twin() as lab:
        return [step_cost(work, lab, "checksum", Side(checksums=True), 0.03)]


def alarms(work: Path) -> list[Row]:
    """Two ranks do eight small collectives in each step, on links that are not slowed much."""
    workload = {"name": "collective", "sizes": ["64B", "4kB"], "steps": 12_500, "nodes": ["node1", "node3"]}
    assert (
        start_run(work / "alarms", 0, workload=workload, protection="checksum", hardware={"slowdown": 40}).wait() == 0
    )
    (trial,) = analyse(RunFolder(work / "alarms")).trials
    count = sum(each.detector == "checksum" for each in trial.detections)
    return [(f"alarms in {8 * trial.steps:,} collectives", str(count), "", "", "0", trial.finished and not count)]


if __name__ == "__main__":
    parts = (stalls, time_lost, cost, scale, drain, quiet, elastic, checksum, checksum_cost, alarms)
    measure_parts({part.__name__: part for part in parts}, "Beside")
