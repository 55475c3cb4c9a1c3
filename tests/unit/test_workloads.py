"""The workloads' settings, what their output means, and what follows from it."""

import json
import math
from dataclasses import replace

import pytest

from ibtestbed import records
from ibtestbed.analysis.effects import change_in
from ibtestbed.analysis.timeline import Timeline, describe_transport, find_failure
from ibtestbed.analysis.trials import summarise_trial
from ibtestbed.engine.ranks import launch_order
from ibtestbed.errors import InputError
from ibtestbed.fabric.builtin import TOPOLOGIES
from ibtestbed.jobs import workload_of
from ibtestbed.jobs.base import Rank
from ibtestbed.jobs.output import cause_of
from ibtestbed.labs.twin import provider
from ibtestbed.measures import MEASURES
from ibtestbed.store.runfolder import TrialRecord
from tests.fabrics import equipped
from tests.plans import load

TOPOLOGY = TOPOLOGIES["leaf-spine"]
CUT = "{kind: link_down, target: node1, at: 1s, duration: 1s}"


def with_gpus(topology):
    return equipped(provider.scope(topology), has_gpu=True)


def loaded(workload, more="", scope=provider.scope):
    return load(f"name: t\nworkload: {workload}\n{more}".encode(), "t.yml", scope, home="/study")


def trial(workload, more="", scope=provider.scope):
    return loaded(workload, more, scope).plan.trials[0]


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("{name: infre}", "did you mean 'infer'"),
        ("{name: infer, steps: 5}", "'steps' is a setting of the workload train or collective"),
        ("{parallelism: fdsp}", "did you mean 'fsdp'"),
        ("{parallelism: tensor, model: gpt, width: 40}", "a multiple of 32"),
        ("{parallelism: pipeline, depth: 1}", "the least is 2"),
        ("{name: infer, model: distilgpt2}", "OWNER/NAME"),
        ("{name: infer, tokens: 4}", "only for a Hugging Face model"),
        ("{name: infer, rate: 1e6}", "1,000,000 requests"),
        ("{name: infer, rate: 5Mb/s}", "unknown unit"),
        ("{name: infer, deadline: 0s}", "more than 0"),
        ("{name: infer, failover: perhaps}", "true or false"),
        ("{name: collective, sizes: [8], ranks_per_node: 2}", "the least on 8 ranks is 32B"),
        ("{model: resnet-50, parallelism: tensor}", "use ddp or fsdp or pipeline"),
        ("{model: a/b, parallelism: pipeline}", "use ddp or fsdp"),
        ("{model: resnet18, depth: 3}", "set by a ResNet's name"),
        ("{name: infer, mode: tiers, nodes: [node1, node2, node3, node4]}", "3 tiers and 4 nodes"),
        ("{name: infer, mode: tiers, ranks_per_node: 2}", "one rank on a node"),
        ("{name: infer, mode: tiers, model: gpt}", "list your own 'tiers'"),
        ("{name: infer, tiers: [{name: a}, {name: b}]}", "only for the mode tiers"),
        ("{name: infer, mode: tiers, tiers: [{name: a}, {name: a}]}", "the same name"),
        ("{name: server}", "missing key 'command'"),
        ("{name: server, command: a, body: '{a: 1}'}", "not JSON"),
        ("{name: server, command: a, path: health}", "not a URL's path"),
        ("{name: server, command: a, ranks_per_node: 2}", "each need a port"),
        ("{name: command, command: torchrun --nproc-per-node 4 a.py, ranks_per_node: 2}", "told to start 4"),
        ("{name: command, command: accelerate launch --num_processes 4 a.py}", "takes no options here"),
        ("{name: command, command: a, deadline: 1s, metrics: {step: a}}", "has no 'metrics'"),
        ("{name: collective, sizes: [4Kb]}", "unknown unit"),
        ("{name: collective, operations: allreduce}", "did you mean 'all_reduce'"),
        ("{name: command}", "missing key 'command'"),
        ("{name: command, command: 'cd x && python a.py'}", "no shell reads it"),
        ("{name: command, command: 'A=1 python a.py'}", "under 'env'"),
        ('{name: command, command: "python \'a.py"}', "quotation"),
        ("{name: command, command: a, metrics: {loss: loss}}", "needs a group"),
        ("{name: command, command: a, metrics: {step: '(a)(b)'}}", "2 groups"),
        ("{name: command, command: a, metrics: {loss: '('}}", "not a regular expression"),
    ],
)
def test_a_mistake_is_named_with_its_line(workload, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        loaded(workload)


@pytest.mark.parametrize(
    ("workload", "more", "message"),
    [
        ("{}", "transport: {ib_timeout: 14}", "belongs to the path 'verbs'"),
        (
            "{name: server, command: a}",
            "scenarios: [{name: s, faults: [{kind: silent_corruption, target: a, rate: 1%, at: 1s, duration: 1s}]}]",
            "cannot reach a server",
        ),
    ],
)
def test_what_a_job_cannot_do_is_refused(workload, more, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        loaded(workload, more)


def test_a_scenario_keeps_the_campaigns_workload_or_names_another_and_the_resolved_text_means_the_same():
    scenarios = f"""scenarios:
      - {{name: same, workload: {{rate: 5/s}}, faults: [{CUT}]}}
      - {{name: own, workload: {{name: command, command: "python 'a b.py' '&&'", folder: sub}}, faults: [{CUT}]}}
      - {{name: sizes, workload: {{name: collective, sizes: [1K, 1 MB], operations: all-reduce}}, faults: [{CUT}]}}"""
    first = loaded("{name: infer, mode: replicas, nodes: [node1, node2], folder: code}", scenarios)
    same, own, sizes = (each.job for each in first.plan.trials[1::2])
    assert (same.settings["mode"], same.steps, same.folder) == ("replicas", 100, None)
    assert (own.nodes, own.folder, own.files) == (("node1", "node2"), "/study/code/sub", (".", "a b.py"))
    assert (sizes.settings["sizes"], sizes.settings["operations"]) == ([1024, 10**6], ["all_reduce"])
    assert [each.title for each in first.plan.trials[::2]] == ["baseline", "baseline (for own)", "baseline (for sizes)"]
    assert load(first.resolved_text.encode(), "r.yml", provider.scope, home="/elsewhere").plan == first.plan


@pytest.mark.parametrize(
    "workload",
    [
        "{name: {sweep: [train, collective]}, steps: 9}",
        "{name: infer, rate: 2.5}",
        "{name: infer, mode: tiers, tiers: [{name: a, width: 4}, {name: b, model: resnet, round_trip: 20ms}]}",
        "{name: server, command: 'serve --port {port}', body: '[1]', ranks_per_node: 2, python: env}",
    ],
)
def test_resolved_text(workload):
    first = loaded(workload)
    assert load(first.resolved_text.encode(), "r.yml", provider.scope).plan == first.plan


def test_with_gpus_nccl_is_given_the_adapter_and_the_timers_and_the_ranks_meet_on_the_management_network():
    lab = provider.describe(TOPOLOGY, None, {})
    lab = replace(lab, hosts={name: replace(host, management_interface="eno1") for name, host in lab.hosts.items()})
    env = launch_order(
        Rank(lab, trial("{}", "transport: {ib_timeout: 14, retry_count: 0}", with_gpus), 1, "token", TOPOLOGY.compute)
    ).env
    wanted = {"NCCL_IB_HCA": "=ibsim0:1", "NCCL_IB_TIMEOUT": "14", "NCCL_IB_RETRY_CNT": "0"}
    assert (wanted | {"NCCL_SOCKET_IFNAME": "=eno1", "MASTER_ADDR": "10.0.0.1"}).items() <= env.items()
    assert not {"CUDA_VISIBLE_DEVICES", "NCCL_NET"} & env.keys()
    env = launch_order(Rank(lab, trial("{}", "transport: {path: ip}", with_gpus), 1, "token", TOPOLOGY.compute)).env
    assert (env["NCCL_NET"], env["NCCL_SOCKET_IFNAME"]) == ("Socket", "=ib0")


def read(job, lines, rank=0):
    output = workload_of(job).output(rank)
    return [report for t, line in enumerate(lines) for report in output.read(f"{line}\n", t)[0]]


@pytest.mark.parametrize(
    ("lines", "fallback"),
    [
        (["h:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eno1", "NCCL INFO Using network IB"], None),
        (["NCCL INFO NET/IB : No device found.", "h:1:1 [0] NCCL INFO Using network Socket"], "Socket"),
        (["h:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_2:1/RoCE [RO]", "NCCL INFO Using network IB"], "RoCE"),
        (['{"backend": "gloo"}'], "Gloo"),
    ],
)
def test_a_verbs_job_that_falls_back(lines, fallback):
    job = trial("{}", "", with_gpus).job
    said = describe_transport(job, read(job, lines)).fallback
    assert fallback in said if fallback else said is None


def test_only_traffic_between_the_ranks_shows_the_network():
    def look(rank, *flows):
        own = [
            records.Flow(interface=name, on_fabric=name == "ib0", address=f"{name}.{rank}", peer=peer, bytes=count)
            for name, peer, count in flows
        ]
        return records.RankFlows(t=0, rank=rank, flows=own)

    looks = [look(0, ("ib0", "ib0.1", 50_000), ("eth0", "a file server", 10**9)), look(1, ("ib0", "ib0.0", 50_000))]
    described = describe_transport(trial("{}").job, looks)
    assert (described.interface, described.fallback) == ("ib0", None)


def own_job(metrics):
    return trial(json.dumps({"name": "command", "command": "a", "metrics": metrics, "samples_per_step": 4})).job


def test_patterns_follow_epochs_colours_and_values_on_lines_of_their_own():
    job = own_job({"step": r"it (\S+)", "loss": r"loss=(\S+)", "accuracy": r"acc ([\d.]+)"})
    lines = [
        "it 0 loss=2.5,",
        "it 0 loss=9",
        "\x1b[32mit 1,000\x1b[0m loss=1e-2",
        "acc 0.9%",
        "loss=nan",
        "it 0",
        "acc 97.",
    ]
    reports = read(job, [*lines, "it soon", "acc 250"])
    assert [(r.step, str(r.loss), r.samples) for r in reports if r.event == "step"] == [
        (1, "2.5", 4),
        (1001, "0.01", 4),
        (2001, "nan", 4),
    ]
    assert [(r.step, r.accuracy) for r in reports if r.event == "evaluated"] == [
        (1001, pytest.approx(0.009)),
        (2001, 0.97),
    ]


def test_json_lines_are_read_with_no_patterns_and_odd_ones_are_only_logged():
    odd = ['{"step": "warm-up"}', '{"step": 1e999}', '{"request": 1, "tries": 1}', "{", "{" * 5000, '{"accuracy": [1]}']
    lines = ['{"step": 1, "loss": 0.5, "lr": 3, "rank": 9}', *odd, '{"step": 2, "samples": 7, "accuracy": 0.5}']
    seen = [(each.event, each.rank, getattr(each, "samples", None)) for each in read(own_job({}), lines)]
    assert seen == [("step", 0, 4), ("step", 0, 7), ("evaluated", 0, None)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129", "retries_exceeded"),
        ("NCCL WARN NET/IB : Got completion from peer 10.1.0.2<4567> with error 12, opcode 1", "retries_exceeded"),
        ("Got completion from peer 10.1.0.2<1> with status=12 opcode=0 len=0 vendor err 129", "retries_exceeded"),
        ("Got completion from peer a with status=IBV_WC_RETRY_EXC_ERR(12) vendor_err=129", "retries_exceeded"),
        ("Got completion from peer 10.1.0.2<1> with status=5 opcode=0 len=0 vendor err 249", None),
        ("NCCL WARN NET/IB : Got async event : port error", None),
        (
            "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE",
            "collective_timeout",
        ),
        ("RuntimeError: [gloo] Timed out waiting 6000ms for recv operation to complete", "collective_timeout"),
        ("RuntimeError: [pair.cc:534] Connection closed by peer [10.1.0.2]:4567", "peer_lost"),
        ("ncclRemoteError: A call failed possibly due to a network error", "peer_lost"),
        ("RuntimeError: Function 'MmBackward0' returned nan values in its 0th output.", "nan"),
        ("ValueError: Loss is NaN", "nan"),
        ("  traceback : Signal 9 (SIGKILL) received by PID 41", "killed"),
        ("[rank1]: torch.OutOfMemoryError: CUDA out of memory.", "error"),
        ("loss 0.3, no error: all is well, inference follows", None),
    ],
)
def test_causes(line, cause):
    assert cause_of(line) == cause


def test_the_cause_is_what_led_to_the_rest_and_its_rank_is_the_first_to_see_it():
    def failure(symptoms, exits=()):
        seen = [records.Symptom(t=t, rank=rank, cause=cause, text="") for t, (rank, cause) in enumerate(symptoms)]
        found = find_failure(seen, [records.RankExited(t=9, **each) for each in exits])
        return found and (found.cause, found.rank)

    timeouts = [(0, "nan"), (1, "peer_lost"), (2, "collective_timeout"), (0, "collective_timeout")]
    assert failure(timeouts, [{"rank": 3, "code": -9, "stopped": True}]) == ("collective_timeout", 2)
    assert failure([(0, "peer_lost")], [{"rank": 3, "code": -9}]) == ("killed", 3)
    assert failure([(0, "peer_lost"), (0, "error")], [{"rank": 1, "code": 7}]) == ("error", 1)
    assert failure([(0, "peer_lost"), (0, "error")]) == ("peer_lost", 0)
    assert failure([], [{"rank": 0, "code": -6, "stopped": True}]) is None


def summary(planned, events, codes, baseline=None):
    exits = [records.RankExited(t=events[-1].t, rank=rank, code=code) for rank, code in enumerate(codes)]
    whole = [records.JobLaunched(t=0), *events, *exits, records.TrialEnded(t=99, ending="finished")]
    timeline = Timeline(TrialRecord(planned, whole, []), TOPOLOGY)
    return summarise_trial(timeline, baseline or timeline), timeline


def test_requests_count_from_when_they_were_due_and_the_unanswered_rank_last():
    planned = trial("{name: infer, mode: replicas, nodes: [node1, node2], rate: 10, duration: 10s, deadline: 1s}")

    def ended(latencies, checksum=0):
        return [
            records.RequestEnded(
                t=5 + n / 10 + (latency or 2), rank=0, request=n + 1, tries=1, latency_s=latency
            ).model_copy(update={"answer": (1,), "right": n != 3, "checksum": checksum} if latency else {})
            for n, latency in enumerate(latencies)
        ]

    whole, baseline = summary(planned, ended([0.01] * 100), [0, 0])
    own, _ = summary(planned, ended([0.01] * 90 + [1.5] * 8 + [None] * 2, checksum=1), [0, -9], baseline)
    assert (own.outcome, own.integrity, own.cause) == ("completed", "within_tolerance", None)
    assert (own.requests.timely, own.requests.late, own.requests.lost, own.requests.wrong) == (90, 8, 2, 1)
    assert (own.availability, own.accuracy) == (0.9, pytest.approx(97 / 98))
    assert own.accuracy < whole.accuracy
    assert change_in(MEASURES["accuracy"], own, whole) == 0
    assert (own.latency_s.p50, own.latency_s.p99) == (0.01, None)
    dead, _ = summary(planned, ended([0.01] * 20), [1, 0], baseline)
    assert (dead.outcome, dead.availability, dead.requests.lost, dead.accuracy) == ("failed", 0.2, 80, None)
    assert dead.throughput_per_s == pytest.approx(19 / 9.9)
    assert (whole.timely_accuracy, own.timely_accuracy, dead.timely_accuracy) == (0.99, 0.89, 0.19)


def test_bus_bandwidth_is_that_of_nccl_tests():
    operations = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
    events = [
        records.StepFinished(
            t=step,
            rank=rank,
            step=step,
            samples=1,
            collectives=[{"operation": op, "size_bytes": 1000, "time_s": 0.5 + rank, "wrong": 0} for op in operations],
        )
        for step in (1, 2)
        for rank in range(4)
    ]
    own, _ = summary(trial("{name: collective, steps: 2}"), events, [0] * 4)
    assert [row.algorithm_bytes_per_s for row in own.collectives] == [500] * 4
    assert [row.bus_bytes_per_s for row in own.collectives] == [750, 375, 375, 375]


def test_time_to_accuracy():
    steps = [records.StepFinished(t=n, rank=0, step=10 * n, samples=1, loss=math.nan) for n in range(1, 6)]
    accuracies = [records.Evaluated(t=n, rank=0, step=10 * n, accuracy=a) for n, a in [(2, 0.5), (3, 0.78), (5, 0.8)]]
    own, _ = summary(trial("{name: command, command: a}"), [*steps, *accuracies], [0] * 4)
    assert (own.target_accuracy, own.time_to_accuracy_s) == (pytest.approx(0.76), 2)
    assert (own.latency_s.p50, own.throughput_per_s) == (0.1, 10)
    own, _ = summary(trial("{name: command, command: a, target_accuracy: 90%}"), [*steps, *accuracies], [0] * 4)
    assert own.time_to_accuracy_s is None
