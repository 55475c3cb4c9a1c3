"""The user's own HTTP server under load, and a service in tiers."""

import json

import pytest

from tests.bench import fault_at_step

pytestmark = pytest.mark.slow

TWO = ["node1", "node3"]
# It streams as OpenAI's reference describes, and misbehaves when the prompt asks it to.
STREAMER = """
import http.server, json, sys, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        self.send_response(503 if prompt == "refuse" else 200)
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.end_headers()
        self.tell({"choices": [{"delta": {"role": "assistant"}}]})
        for word in ("It", " is", " Positive."):
            time.sleep(0.05)
            self.tell({"choices": [{"delta": {"content": word}, "finish_reason": None}]})
        if prompt != "hang up":
            self.tell({"error": "out of memory"} if prompt == "fail" else {"choices": [{"finish_reason": "stop"}]})

    def tell(self, message):
        self.wfile.write(f"data: {json.dumps(message)}\\r\\n\\r\\n".encode())

http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
"""
CLASSIFIER = """
import http.server, json, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        answer = {"scores": {"negative": 0.5, "positive": 0.5}, "verdict": "positive" if "good" in text else "negative"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

http.server.HTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
"""


def start(bench, scenarios=(), **workload):
    return bench.start_run(dict(scenarios), steps=None, workload={"name": "server", "nodes": TWO} | workload)


def test_a_real_server_with_a_real_model_goes_through_a_cut(bench):
    workload = {"command": "transformers serve {model} --host {address} --port {port} --dtype float32"}
    workload |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "tokens": 4, "ready_within": "10min"}
    cut = {"cut": [fault_at_step(1, "blackhole", "node3", duration="6s")]}
    bench.finish(start(bench, cut, **workload, rate=0.4, duration="15s"))
    trial = bench.trials()["cut"]
    requests = trial["requests"]
    assert (trial["valid"], trial["outcome"], trial["integrity"]) == (True, "completed", "identical")
    assert (requests["due"], requests["lost"]) == (6, 0)
    assert 0 < requests["first_token_s"]["p50"] < trial["latency_s"]["p50"]
    assert requests["between_tokens_s"]["p50"] > 0
    assert {each["tokens"] for each in bench.events_of(trial, "request")} <= {3, 4}


def test_a_stream_that_fails_is_lost_and_an_answer_is_judged_by_its_label(bench):
    rows = ["good,positive", '"bad, ""really""",negative', "refuse,positive", "hang up,positive", "fail,positive"]
    data = bench.write("prompts.csv", "\n".join(["text,label", *rows, "fine,positive"]))
    command = f"{bench.write('streamer.py', STREAMER)} {{address}} {{port}}"
    bench.finish(start(bench, command=command, model="any", data=data, rate=6, duration="2s", ranks_per_node=2))
    trial = bench.trials()["baseline"]
    fates = sorted(
        (each["request"], each.get("right"), each.get("tokens")) for each in bench.events_of(trial, "request")
    )
    assert [fate[1:] for fate in fates] == [(True, 3), (False, 3), *[(None, None)] * 3, (True, 3)] * 2
    for rank in (1, 2):
        assert "POST /v1/chat/completions" in (bench.out / f"trials/{trial['id']}/logs/rank{rank}.log").read_text()


def test_a_classifier_of_the_users_own_is_judged_by_its_answer_and_not_by_the_names_of_its_scores(bench):
    command = f"{bench.write('classifier.py', CLASSIFIER)} {{port}}"
    data = bench.write("prompts.csv", 'text,label\n"so ""good""",positive\nbad,negative\n')
    bench.finish(start(bench, command=command, body='{"input": "{prompt}"}', data=data, rate=4, duration="1s"))
    assert bench.trials()["baseline"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"command": "sleep 600"}, "on node3 never became ready: nothing listened on port 8000"),
        ({"command": "python -m http.server --bind 127.0.0.1"}, "listens only on localhost"),
        ({"command": "python -m http.server", "path": "/absent"}, "its last answer was HTTP 404"),
        ({"command": "python -c 'import vllm'"}, "exit code 1; the last that it printed was: ModuleNotFoundError"),
        ({"command": "no-such-server"}, "cannot be started: no-such-server: No such file"),
    ],
    ids=["silent", "localhost", "wrong-path", "crash", "absent"],
)
def test_a_server_that_never_becomes_ready_is_explained_before_any_fault(bench, workload, message):
    run = start(bench, {"cut": [fault_at_step(1)]}, ready_within="4s", **workload)
    assert message in " ".join(bench.finish(run, code=2).split())
    assert [trial.name for trial in bench.out.glob("trials/*")] == ["001-baseline-r1"]


@pytest.mark.alone
def test_as_the_cloud_recedes_timely_accuracy_falls_from_the_large_models_to_the_small_ones(bench):
    bench.call("run", "device-edge-cloud", "--out", bench.out)
    summary = json.loads((bench.out / "summary.json").read_text())
    baselines = [trial["requests"]["tiers"] for trial in summary["trials"] if trial["scenario"] == "baseline"]
    device, edge, cloud = (sum(each["accuracy"] for each in tier) / len(tier) for tier in zip(*baselines, strict=True))
    assert device < edge < cloud
    effects = {each["title"]: each for each in summary["effects"] if each["measure"] == "timely_accuracy"}
    for scenario, floor in [("cloud-delay", edge), ("without-edge", device)]:
        near, far = (effects[f"{scenario} (delay={delay})"] for delay in ("25ms", "150ms"))
        assert near["baseline"] + near["estimate"] == pytest.approx(cloud, abs=0.02)
        assert far["baseline"] + far["estimate"] == pytest.approx(floor, abs=0.03)
        assert far["low"] < far["estimate"] < far["high"]
