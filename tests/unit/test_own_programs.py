"""A user's program that was not written for the testbed: its launch, what is read of it, and its requests."""

import json
import venv
from dataclasses import replace

import pytest

from ibtestbed import records
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.analysis.trials import summarise_trial
from ibtestbed.engine import staging
from ibtestbed.engine.ranks import launch_order
from ibtestbed.errors import InputError
from ibtestbed.jobs import workload_of
from ibtestbed.jobs.base import Rank
from ibtestbed.jobs.observed import HOOK_MARK
from ibtestbed.jobs.output import Stream
from ibtestbed.labs.twin import provider
from ibtestbed.nodes.hosts import Inventory
from ibtestbed.store.runfolder import TrialRecord
from tests.bench import fault
from tests.memory import MemoryTrial
from tests.plans import load

TWO = ["node1", "node2"]


def plan(home="/study", **workload):
    campaign = {"name": "t", "seed": 7, "workload": {"name": "command", "command": "a", "nodes": TWO} | workload}
    campaign["scenarios"] = [{"name": "cut", "faults": [fault()]}]
    return load(json.dumps(campaign).encode(), "t.yml", home=str(home)).plan


def launch(planned):
    return launch_order(Rank(provider.describe(planned.topology, None, {}), planned.trials[0], 0, "token", TWO))


def read(text, **workload):
    output, stream = workload_of(plan(**workload).trials[0].job).output(0), Stream()
    lines = stream.add(text, 1.0) + stream.end()
    return [report for line in lines for report in output.read(*line)[0]]


def hook(**values):
    return HOOK_MARK + json.dumps({"steps": 1, "samples": 32, "loss": 0.5} | values)


def test_the_seed_reaches_the_command_line_and_other_braces_are_left():
    command = "python a.py --seed={seed} {{seed}} '${seed}' '{\"lr\": 1}' {other}"
    order = launch(plan(command=command, env={"SEED": "{seed}"}))
    assert (order.argv[2:], order.env["SEED"]) == (["--seed=7", "{seed}", "${seed}", '{"lr": 1}', "{other}"], "7")
    in_a_list = load(b"name: t\nworkload: {name: command, command: [a, --seed, {seed}]}", "t.yml").plan
    assert launch(in_a_list).argv == ["a", "--seed", "1"]


@pytest.mark.parametrize("launcher", ["accelerate launch", "deepspeed"])
def test_a_launcher_for_one_node_is_left_out(launcher):
    assert launch(plan(command=f"{launcher} a.py --epochs 3")).argv == ["a.py", "--epochs", "3"]


@pytest.mark.parametrize(
    ("line", "accuracy", "source"),
    [
        ("{'eval_loss': '0.31', 'eval_accuracy': '0.915', 'eval_runtime': '0.2'}", 0.915, "held_out_text"),
        ("Test set: Average loss: 0.03, Accuracy: 9900/10000 (99%)", 0.99, "held_out_text"),
        ("Accuracy of the network on the 10000 test images: 57 %", 0.57, "held_out_text"),
        ("Epoch 3 train_acc=0.99 val_acc=0.81", 0.81, "held_out_text"),
        ("val acc 81.5, best val acc 90.0", 0.815, "held_out_text"),
        ("epoch 0: {'accuracy': np.float64(0.8), 'f1': 0.7}", 0.8, "text"),
        (" *   Acc@1 69.758 Acc@5 89.078", 0.69758, "text"),
        ("\rEpoch 2: 100%|##| 9/9 [00:01<00:00, 9it/s, acc=0.99, val_acc=0.75]", 0.75, "held_out_text"),
        ("\rValidating:  11%|# | 1/9 [00:01<00:08, 1it/s, acc=1]", None, None),
        ("Test: [ 1/79] Loss 1.2e+00 (1.2e+00) Acc@1  70.31 ( 70.31) Acc@5  89.00 ( 89.00)", None, None),
        ("Test accuracy of plane: 60%", None, None),
        ("Accuracy of plane : 60 %", None, None),
        ("Train Epoch 1 loss 0.3 acc 0.9", None, None),
        ("Best accuracy: 0.99", None, None),
        ("gradient_accumulation_steps 4, accelerate 1.2, grad_acc=4, top_p 0.9, top_k 1", None, None),
    ],
)
def test_an_accuracy_is_read_from_prose(line, accuracy, source):
    found = [(report.accuracy, report.source) for report in read(f"{line}\n") if report.event == "evaluated"]
    assert found == ([(pytest.approx(accuracy), source)] if source else [])


def test_only_the_training_bar_is_followed_through_its_epochs():
    def bar(name, total, more=""):
        frames = (f"\r{name}:  50%|#  | {done}/{total} [00:01<00:01, 2.0it/s{more}]" for done in range(total + 1))
        return "".join(frames) + "\n"

    epochs = (bar(f"Epoch {epoch}", 3, f", loss=0.{epoch}") + bar("Validating", 2) for epoch in (1, 2))
    steps = read(bar("Loading weights", 9) + "".join(epochs))
    assert [(each.step, each.loss, each.source) for each in steps] == [
        (step, 0.1 if step < 4 else 0.2, "bar") for step in range(1, 7)
    ]


def test_the_hooks_lines_are_counted_and_kept_out_of_the_log():
    output = workload_of(plan().trials[0].job).output(0)
    told = [output.read(f"{line}\n", 1.0) for line in (hook(), f"half a line{hook(steps=2, samples=0)}")]
    assert [(reports[0].step, reports[0].samples, is_logged) for reports, is_logged in told] == [
        (1, 32, False),
        (3, 1, True),
    ]
    assert read(f"{hook(loss=float('nan'))}\n")[1].cause == "nan"


def test_a_program_that_reports_its_own_steps_is_timed_by_those_and_not_by_the_hook():
    def run(baseline_events):
        memory = MemoryTrial(fault(at="1s"), workload={"name": "command", "command": "a"})
        memory.baseline_events = baseline_events
        lines = [(number / 10, hook()) for number in range(1, 51)]
        lines += [(number / 10 + 0.01, json.dumps({"step": number, "samples": 5})) for number in range(10, 51, 10)]
        for node in memory.nodes.values():
            node.script = [*sorted(lines), (6.0, 0)]
        memory.run()
        return memory

    first = run([])
    timeline = Timeline(TrialRecord(first.trial, first.events, []), first.lab.topology)
    assert timeline.steps.numbers.tolist() == [10, 20, 30, 40, 50]
    second = run(first.events)
    assert {step.source for step in second.of("step")} == {None}
    assert second.phases()[0] == ("started", 2.01)


def summarise(planned, number, events, code=0, baseline=None):
    exits = [records.RankExited(t=events[-1].t if events else 1, rank=rank, code=code) for rank in (0, 1)]
    whole = [records.JobLaunched(t=0), *events, *exits, records.TrialEnded(t=99, ending="finished")]
    timeline = Timeline(TrialRecord(planned.trials[number], whole, []), planned.topology, baseline)
    return summarise_trial(timeline, baseline or timeline), timeline


@pytest.mark.parametrize(("first_loss", "integrity"), [(0.5, "diverged"), (0.6, "unknown")])
def test_other_weights_are_blamed_on_a_fault_only_if_the_program_repeated_itself_until_then(first_loss, integrity):
    def training(loss, weights, *more):
        steps = [records.StepFinished(t=n, rank=0, step=n, samples=1, loss=loss / n, source="hook") for n in (1, 2, 3)]
        return [*more, *steps, records.Weights(t=4, rank=0, weights_sha256=weights, source="hook")]

    planned, started = plan(), records.FaultChanged(t=1.5, fault=0, phase="started")
    _, baseline = summarise(planned, 0, training(0.5, "a"))
    assert summarise(planned, 1, training(first_loss, "b", started), baseline=baseline)[0].integrity == integrity


def served(latencies, right=True):
    """The reports of requests that fall due ten a second, and are numbered from 0."""
    output, reports = workload_of(plan(deadline="1s").trials[0].job).output(0), []
    for number, latency in latencies.items():
        line = {"request": number} | ({"latency_s": latency, "right": right} if latency else {})
        reports += output.read(json.dumps(line), 5 + number / 10 + (latency or 1))[0]
    return reports


def test_a_program_with_a_deadline_gets_the_measures_of_requests():
    planned, healthy = plan(deadline="1s"), dict.fromkeys(range(24), 0.1)
    whole, baseline = summarise(planned, 0, served(healthy))
    assert (whole.availability, whole.timely_accuracy, whole.requests.rate_per_s) == (1, 1, pytest.approx(10))
    harmed = healthy | dict.fromkeys(range(5, 18), 2.0) | {18: None}
    del harmed[19]
    own, _ = summarise(planned, 1, served(harmed), baseline=baseline)
    assert (own.requests.due, own.requests.late, own.requests.lost, own.availability) == (24, 13, 2, 9 / 24)
    assert (own.accuracy, own.timely_accuracy, own.integrity) == (1, 9 / 24, "unknown")


@pytest.mark.parametrize("answered", [0, 6])
def test_if_it_dies_as_many_were_due_as_in_its_baseline(answered):
    planned = plan(deadline="1s")
    _, baseline = summarise(planned, 0, served(dict.fromkeys(range(24), 0.1)))
    own, _ = summarise(planned, 1, served(dict.fromkeys(range(answered), 0.1)), code=1, baseline=baseline)
    assert (own.outcome, own.requests.due, own.requests.lost) == ("failed", 24, 24 - answered)
    assert own.availability == own.timely_accuracy == answered / 24


def test_answers_that_are_not_judged_have_no_accuracy():
    own, _ = summarise(plan(deadline="1s"), 0, served(dict.fromkeys(range(5), 0.1), right=None))
    assert (own.availability, own.accuracy, own.timely_accuracy, own.requests.wrong) == (1, None, None, 0)


def stage(planned):
    return staging.Staging(planned, provider.describe(planned.topology, None, {}))


def test_a_venv_is_found_from_the_jobs_folder_and_gets_a_fork_server_of_its_own(tmp_path):
    venv.create(tmp_path / "my env", symlinks=True)
    planned = plan(tmp_path, python="my env")
    host = stage(planned).lab_for(planned.trials[0].job).hosts["node1"]
    assert host.job_python == str(tmp_path / "my env/bin/python")
    assert host.fork_server != provider.describe(planned.topology, None, {}).hosts["node1"].fork_server
    built_in = load(b"name: t\nworkload: {python: my env}", "t.yml", home=str(tmp_path)).plan
    with pytest.raises(InputError, match="my env, cannot be used: it has no torch"):
        stage(built_in)
    with pytest.raises(InputError, match="it has no torch"):
        stage(plan(tmp_path, python="my env", command="torchrun -m a"))


def test_a_missing_venv_is_named(tmp_path):
    with pytest.raises(InputError, match=f"`python`, {tmp_path}/.venv, cannot be used: there is no {tmp_path}/.venv"):
        stage(plan(tmp_path, python=".venv"))


def test_a_copy_leaves_out_what_is_not_the_jobs_and_has_a_limit(tmp_path):
    kept = ["a.py", "lib/b.py"]
    left = [".git/config", ".vault", "env/pyvenv.cfg", "runs/1/campaign.resolved.yml", "hosts.yml", "group_vars/all"]
    left += ["password.txt"]
    for name in kept + left:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    planned = plan(tmp_path)
    lab = provider.describe(planned.topology, None, {})
    inventory = Inventory(files=(f"{tmp_path}/hosts.yml",), options=(f"--vault-password-file={tmp_path}/password.txt",))
    staged = staging.Staging(planned, replace(lab, inventory=inventory))
    assert [file for file in staged.files_to_copy(str(tmp_path)) if file.is_file()] == [
        tmp_path / name for name in kept
    ]
    with (tmp_path / "data.bin").open("wb") as large:
        large.truncate(staging.MOST_COPIED_BYTES + 1)
    with pytest.raises(InputError, match=r"at data\.bin it passes 256 MiB"):
        staged.files_to_copy(str(tmp_path))
