"""Jobs with two ranks on each host of a rail-optimised twin."""

import json
import math
import subprocess
from pathlib import Path

import pytest

from ibtestbed.analysis.trials import TOLERANCE
from tests.bench import IN_FLIGHT, Bench, fault_at_step
from tests.integration.test_programs import ALONE, ENV, merged

STEPS = 60
RAILS = {"topology": "rail-optimised:4x2", "workload": {"ranks_per_node": 2}, "steps": STEPS}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("rails")) as bench:
        cuts = {f"rail{rail}": [fault_at_step(3, "blackhole", f"node2/mlx5_{rail}", "500ms")] for rail in (0, 1)}
        bench.finish(bench.start_run(cuts, **RAILS))
        yield bench


@pytest.mark.parametrize("name", ["rail0", "rail1"])
def test_a_fault_on_either_rail_stops_the_job_and_leaves_its_weights(run, name):
    trial = run.trials()[name]
    assert [trial[key] for key in ("valid", "exposed", "outcome", "integrity")] == [
        True,
        True,
        "completed",
        "identical",
    ]
    assert run.steps_during_fault(trial, 0.5) <= IN_FLIGHT
    assert trial["retransmission_timeouts"] > 0
    assert trial["outage_s"] == 0.5


def test_every_rank_counts_and_the_wire_is_measured(run):
    baseline = run.trials()["baseline"]
    assert [rank["node"] for rank in baseline["ranks"]] == [f"node{number // 2 + 1}" for number in range(8)]
    assert baseline["throughput_per_s"] * baseline["duration_s"] == pytest.approx((STEPS - 1) * 8 * 32)
    assert 0 < baseline["wire"]["communication_s"] <= baseline["duration_s"]


def test_the_weights_are_those_of_one_process(run):
    request = json.dumps([1, "reference", f"--steps={STEPS}", f"--batch-size={8 * 32}"])
    argv = [*ALONE, Path(__file__).parents[1] / "forked.py"]
    answer = subprocess.run(argv, env=ENV, input=request, capture_output=True, text=True, check=True).stdout
    wanted = merged(json.loads(answer)[1][0])["weights_sketch"]
    sketches = [each["weights_sketch"] for each in run.events_of(run.trials()["rail1"], "weights")]
    assert len(sketches) == 8
    assert max(math.dist(each, wanted) for each in sketches) < TOLERANCE * math.hypot(*wanted)


@pytest.mark.slow
def test_queue_pairs_faults_in_the_ranks_and_a_restart_all_follow_the_ranks(bench):
    second_rail = fault_at_step(3, "blackhole", "node2/mlx5_1", "1h")
    scenarios = {
        "verbs": {"transport": {"path": "verbs", "ib_timeout": 16}, "faults": [second_rail]},
        "pause": [fault_at_step(3, "node_pause", "node2")],
        "kill": [fault_at_step(3, "node_down", "node2")],
        "flips": [fault_at_step(3, "silent_corruption", "node2", rate="1%", bits="sign")],
        "restart": {
            "protection": {"checkpoint": {"interval": "1s"}},
            "transport": {"timeout": "4s"},
            "faults": [second_rail | {"at_step": 70, "duration": "6s"}],
        },
    }
    workload = {"ranks_per_node": 2, "nodes": ["node1", "node2"]}
    bench.finish(bench.start_run(scenarios, **RAILS | {"workload": workload, "steps": 150}))
    trials = bench.trials()
    assert all(trial["valid"] for trial in trials.values())
    assert (trials["verbs"]["cause"], trials["verbs"]["cause_rank"] % 2) == ("retries_exceeded", 1)
    assert (trials["pause"]["integrity"], trials["flips"]["integrity"]) == ("identical", "diverged")
    exits = bench.events_of(trials["kill"], "rank_exited")
    assert {each["rank"] for each in exits if each.get("code") == -9 and not each["stopped"]} == {2, 3}
    logs = bench.out / "trials" / trials["flips"]["id"] / "logs"
    assert sorted(log.name for log in logs.iterdir() if "flipped" in log.read_text()) == ["rank2.log", "rank3.log"]
    assert (trials["restart"]["outcome"], trials["restart"]["integrity"]) == ("restarted", "identical")


@pytest.mark.slow
@pytest.mark.alone
def test_the_hardware_sets_the_links_rate_and_the_report_says_when_the_machine_set_the_pace(bench):
    bench.call("lab", "up", "--link-rate", "400Gb/s", "--slowdown", "10")
    shaper = json.loads(bench.on("node1", "tc", "-json", "qdisc", "show", "dev", "ib0"))[0]
    assert shaper["options"]["rate"] * 8 == 40e9
    assert "run at 1/10 of their 400 Gb/s, and this needs 1/4000" in bench.finish(bench.start_run({}), code=2)
    bench.finish(bench.start_run({}, steps=400, hardware={"link_rate": "400Gb/s", "slowdown": 10}))
    assert bench.trials()["baseline"]["wire"]["busy"] < 0.5
    assert "The machine, not the wire, set its pace" in (bench.out / "report.html").read_text()
