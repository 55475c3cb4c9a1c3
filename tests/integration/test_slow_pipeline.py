"""A pipeline whose last stage is far away."""

from statistics import median

import pytest

from tests.bench import fault

pytestmark = [pytest.mark.slow, pytest.mark.alone]


@pytest.mark.parametrize("path", ["ip", "verbs"])
def test_a_request_crosses_each_slow_hop_once_and_none_queues(bench, path):
    """Latency is counted in crossings of the slow cable. Several requests are on it at once."""
    delay_s = 0.15
    workload = {"name": "infer", "model": "cnn", "nodes": ["node1", "node2", "node3"], "rate": "10/s", "duration": "5s"}
    scenarios = {"far": [fault("latency", "node3", at="1s", duration="3s", delay=f"{delay_s}s")]}
    bench.finish(bench.start_run(scenarios, steps=None, workload=workload, transport={"path": path}))
    latencies_s = {e["request"]: e["latency_s"] for e in bench.lines(2) if e["event"] == "request"}
    for first in (15, 30):  # Early in the fault, and late.
        assert round(median(latencies_s[number] for number in range(first, first + 7)) / delay_s) == 2
    assert bench.trials()["far"]["integrity"] == "identical"
