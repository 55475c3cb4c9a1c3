"""Trials that go wrong, and the trial after them."""

import re

import pytest

from tests.bench import eventually, fault
from tests.ordering import seed_for_order

HARMLESS = [fault(target="node1:2", duration="300ms")]


def ranks(bench):
    servers = bench.processes("workloads.pyz")
    return [process for process in servers if process.parent() in servers and not process.children()]


@pytest.mark.slow
def test_jobs_that_fail_hang_and_crash_leave_nothing_and_spoil_nothing(bench):
    bench.call("lab", "up")
    outage = [fault(duration="10min")]
    scenarios = {
        "times-out": {"faults": outage, "transport": {"timeout": "2s"}, "expect": {"accuracy": {"max": 1}}},
        "hangs": {"faults": outage, "workload": {"hang_limit": "3s"}},
        "crashes": outage,
        "after": HARMLESS,
    }
    run = bench.start_run(scenarios, steps=60, seed=seed_for_order(*scenarios))
    bench.await_event(6, phase="effective")
    assert len(ranks(bench)) == 4, "the earlier trials' ranks are gone"
    ranks(bench)[1].kill()
    output = bench.finish(run, code=1)

    trials = bench.trials()
    outcomes = {name: trials[name]["outcome"] for name in scenarios}
    assert outcomes == {"times-out": "failed", "hangs": "hung", "crashes": "failed", "after": "completed"}
    assert all(trial["valid"] for trial in trials.values())
    assert trials["hangs"]["stall_s"] >= 3
    assert (trials["after"]["integrity"], trials["after"]["exposed"]) == ("identical", False)
    causes = {name: trials[name]["cause"] for name in scenarios}
    assert causes == {"times-out": "collective_timeout", "hangs": None, "crashes": "killed", "after": None}
    assert [" in main" in stack for stack in trials["hangs"]["stacks"].values()] == [True] * 4
    assert "Timed out" in "".join(log.read_text() for log in bench.out.glob("trials/002-*/logs/*"))
    assert "accuracy is null; expected at most 1" in output
    assert "hit no cable that carried the job's traffic" in output
    assert bench.is_healthy()
    eventually(lambda: not bench.processes("workloads.pyz") and not bench.processes("agent.pyz"))


@pytest.mark.slow
def test_whole_switches_are_cut_and_restored_and_a_dead_job_exits_0(bench):
    scenarios = {
        "spine": [fault(target="spine1", duration="2s")],
        "leaf": [fault(target="leaf1")],
        "two-uplinks": [fault(target="leaf2:5", at="0s"), fault(target="leaf2:6", at="200ms", duration="10min")],
    }
    bench.finish(bench.start_run(scenarios, steps=100, workload={"hang_limit": "5s"}))
    trials = bench.trials()
    assert [len(trials[name]["faults"][0]["cables"]) for name in scenarios] == [3, 6, 1]
    assert all(each["verified"] for name in scenarios for each in trials[name]["faults"])
    times = {event["phase"]: event["t"] for event in bench.lines(2) if event["event"] == "fault"}
    read = {s["port"][0] for s in bench.lines(2, "counters.jsonl") if times["effective"] < s["t"] < times["reverted"]}
    assert "spine2" in read, "the fabric is still read, though the master's own switch is down"
    first, second = trials["two-uplinks"]["faults"]
    assert abs(second["planned_s"] - first["planned_s"] - 0.2) < 1e-4


@pytest.mark.slow
def test_the_testbeds_own_processes_may_die_in_a_trial(bench):
    """A broken line is resumed, a dead watchdog is replaced, and a dead agent costs only its own trial."""
    bench.call("lab", "up")
    scenarios = {"line": [fault(duration="2s")], "agent": [fault(duration="10min")], "after": HARMLESS}
    run = bench.start_run(scenarios, seed=seed_for_order(*scenarios))
    bench.await_event(2, phase="effective")
    for process in bench.processes("/node2/agent.pyz attach")[-1:] + bench.processes("/sm1/agent.pyz watchdog"):
        process.kill()
    bench.await_event(3, phase="effective")
    bench.processes("/sm1/agent.pyz serve")[0].kill()
    assert "'agent' has no valid repeat" in bench.finish(run, code=3)

    trials = bench.trials()
    assert [trial["valid"] for trial in trials.values()] == [True, True, False, True]
    assert [e["step"] for e in bench.lines(2) if e["event"] == "step" and e["rank"] == 1] == list(range(1, 101))
    assert trials["after"]["integrity"] == "identical"
    assert bench.is_healthy()


@pytest.mark.slow
def test_a_port_that_someone_else_disabled_is_left_disabled(bench):
    bench.call("lab", "up")
    bench.on("sm1", "ibportstate", "-D", "0,1,2", "1", "disable")
    eventually(lambda: not bench.is_healthy())
    run = bench.start_run({"theirs": HARMLESS, "too-late": [fault(at="10min")]})
    bench.await_event(1, step=1)
    assert "Another run" in bench.call("run", "demo", code=3)
    output = bench.finish(run, code=3)
    assert "down before the run began: leaf2:1 - node1:2" in output
    assert re.search("before the injection, leaf2:1 did not read back", bench.trials()["theirs"]["invalid_reason"])
    assert "before any fault was due" in bench.trials()["too-late"]["invalid_reason"]
    assert "leaf2:1 - node1:2 is Down/Disabled" in bench.call("lab", "status")


@pytest.mark.slow
@pytest.mark.alone
def test_with_no_subnet_manager_a_campaigns_uplink_cut_kills_the_job(bench):
    bench.call("lab", "up")
    for process in reversed(bench.processes("opensm -F")):
        process.kill()
    bench.finish(
        bench.start_run({"cut": [fault(target="busiest", at="1s", duration="3s")]}, transport={"timeout": "2s"})
    )
    trial = bench.trials()["cut"]
    assert (trial["valid"], trial["exposed"], trial["outcome"]) == (True, True, "failed")
    assert sum(event["event"] == "routing" for event in bench.lines(2)) == 1
