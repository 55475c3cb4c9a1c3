"""How closely faults on four nodes start together, and whether a flap drifts; beside what a user would do by hand."""

import math
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median

from driver import start_run, sweeping_twin

from ibtestbed.nodes.ansible import Ansible
from ibtestbed.nodes.hosts import Lab
from ibtestbed.records import FaultChanged, FaultPlanned
from ibtestbed.store.runfolder import RunFolder, TrialRecord

MOMENTS, PLAIN_MOMENTS, CYCLES, HALF_CYCLE_S = 100, 10, 100, 0.15
NODES = ["node1", "node2", "node3", "node4"]


def drift_s(downs: list[float]) -> float:
    """How much later than their times the last ten cycles begin, than the first ten do."""
    assert len(downs) == CYCLES
    lateness = [at - cycle * 2 * HALF_CYCLE_S for cycle, at in enumerate(downs)]
    return abs(median(lateness[-10:]) - median(lateness[:10]))


def spreads_s(record: TrialRecord) -> list[float]:
    """How far apart each moment's faults began. There is no figure if the machine could not put them all in place."""
    assert {fault.host for fault in record.trial.faults} == set(NODES)
    changes = [event for event in record.events if isinstance(event, FaultChanged)]
    if sum(change.phase == "effective" for change in changes) < MOMENTS * len(NODES):
        return [math.nan]
    planned = {event.fault: event.planned for event in record.events if isinstance(event, FaultPlanned)}
    starts = defaultdict(list)
    for change in changes:
        if change.phase == "started":
            starts[planned[change.fault]].append(change.t)
    assert [len(times) for times in starts.values()] == [len(NODES)] * MOMENTS
    return [max(times) - min(times) for times in starts.values()]


def own(folder: Path) -> tuple[list[float], float]:
    """Each moment's spread, and the drift. The flap is on a port that the job does not use, so that the load stays."""
    loss = {"kind": "packet_loss", "rate": "0.01%", "at": "1s", "every": "400ms", "count": MOMENTS, "duration": "100ms"}
    flap = {"kind": "link_flap", "target": "node1:2", "down": f"{HALF_CYCLE_S}s", "up": f"{HALF_CYCLE_S}s", "at": "1s"}
    scenarios = [
        {"name": "together", "faults": [loss | {"target": f"{node}:1"} for node in NODES]},
        {"name": "flap", "faults": [flap | {"duration": f"{2 * HALF_CYCLE_S * CYCLES:g}s"}]},
    ]
    with sweeping_twin():
        code = start_run(folder, 1500, scenarios=scenarios).wait()
    _, together, flapping = RunFolder(folder).trials(RunFolder(folder).info())
    downs = [e.t for e in flapping.events if isinstance(e, FaultChanged) and e.phase in ("started", "down")]
    spreads = spreads_s(together)
    assert code == 0 or math.isnan(spreads[0]), "The run failed, and not for falling behind."
    return spreads, drift_s(downs)


def plain(lab: Lab, log: Path) -> tuple[list[float], float]:
    """One task on the four nodes, with a fork for each; and a shell loop of ibportstate and sleep."""
    play = {"hosts": NODES, "gather_facts": False, "tasks": [{"command": "date +%s.%N"}]}
    spreads = []
    for _ in range(PLAIN_MOMENTS):
        times = [float(result["stdout"]) for _, result in Ansible(lab.inventory, log).play([play], {}, ["--forks=4"])]
        spreads.append(max(times) - min(times))
    turn = f"ibportstate -D 0,1,2 1 $state >/dev/null; sleep {HALF_CYCLE_S}"
    loop = f"for cycle in $(seq {CYCLES}); do date +%s.%N; for state in disable on; do {turn}; done; done"
    downs = subprocess.run(lab.hosts["sm1"].command(["sh", "-c", loop]), capture_output=True, check=True).stdout
    return spreads, drift_s(list(map(float, downs.split())))
