"""A run with secrets is interrupted, resumed and extended, on the twin."""

import json
import re
import signal

import pytest

from tests.bench import fault

JOB = """echo "own: $HF_TOKEN, of ${#HF_TOKEN} letters; the testbed's: ${IBTESTBED_INFLUX_TOKEN-none}"
for step in 1 2 3 4 5 6; do echo "{\\"step\\": $step}"; sleep 0.15; done"""
WORKLOAD = {"name": "command", "command": ["sh", "-c", JOB], "nodes": ["node1", "node2"]}
SCENARIOS = {name: [fault(at="100ms", duration="300ms")] for name in ("one", "two")}


def started(bench):
    """The attempts' folders, in the order in which they ran."""
    files = bench.out.glob("trials/*/events.jsonl")
    return [file.parent.name for file in sorted(files, key=lambda f: json.loads(f.read_text().partition("\n")[0])["t"])]


@pytest.mark.slow
def test_a_run_with_secrets_is_resumed_once_with_a_fresh_baseline_and_more_repeats(bench):
    bench.env |= {"IBTESTBED_INFLUX_TOKEN": "testbeds-s3cr3t", "IBTESTBED_RERUNS": "0"}
    campaign = {"steps": None, "workload": WORKLOAD | {"env": {"HF_TOKEN": "hf_s3cr3t"}}}
    said = bench.finish(bench.start_run(SCENARIOS, ["--dry-run"], **campaign))
    baseline, first, second = re.findall(r"(?m)^(\d{3}-\S+):", said)
    run = bench.start_run(SCENARIOS, **campaign)
    bench.await_event(1, step=1)
    for name in ("opensm", "agent.pyz"):
        assert bench.processes(name)
        assert not [each for each in bench.processes(name) if "s3cr3t" in str([each.environ(), each.cmdline()])]
    bench.await_event(int(second[:3]), event="trial_started")
    run.send_signal(signal.SIGSTOP)
    resume = ["run", "campaign.yml", "--out", bench.out, "--resume"]
    home, bench.env["IBTESTBED_HOME"] = bench.env["IBTESTBED_HOME"], str(bench.folder / "another-home")
    assert "Another run is writing to" in bench.call(*resume, code=3)
    bench.env["IBTESTBED_HOME"] = home
    run.send_signal(signal.SIGINT)
    run.send_signal(signal.SIGCONT)
    said += bench.finish(run, 130)

    planned = re.findall(r"(?m)^(\d{3}-\S+):", bench.call(*resume, "--repeats", 2, "--dry-run"))
    said += bench.call(*resume, "--repeats", 2) + bench.call("export", bench.out)
    assert planned[:3] == ["007-baseline-r1", second, "004-baseline-r2"]
    assert [name.partition(".")[0] for name in started(bench)] == [baseline, first, second, *planned]
    trials = {each["id"]: each for each in json.loads((bench.out / "summary.json").read_text())["trials"]}
    assert (trials[first]["baseline_id"], trials[second]["baseline_id"]) == (baseline, "007-baseline-r1")
    assert "repeats: 2" in (bench.out / "campaign.resolved.yml").read_text()
    log = (bench.out / f"trials/{second}.2/logs/rank0.log").read_text()
    assert "own: ${HF_TOKEN}, of 9 letters; the testbed's: none" in log
    assert "s3cr3t" not in said
    assert not [file for file in bench.out.rglob("*") if file.is_file() and b"s3cr3t" in file.read_bytes()]
