"""The user's own scripts, unedited, with the real Trainer, accelerate, DeepSpeed and tqdm."""

import json
import re
import shutil
import venv
from pathlib import Path

import pytest

from ibtestbed import paths
from tests.bench import Bench, fault_at_step

pytestmark = pytest.mark.slow

EXAMPLES = paths.DATA / "examples/own-code"
TWO = ["node1", "node3"]


def log_of(bench, trial, rank=0):
    return (bench.out / "trials" / trial["id"] / f"logs/rank{rank}.log").read_text()


def own_count(bench, trial):
    return tuple(map(int, re.search(r"Trained for (\d+) steps on (\d+) samples", log_of(bench, trial)).groups()))


def counted(bench, trial):
    return trial["steps"], sum(step["samples"] for step in bench.events_of(trial, "step") if step["source"] == "hook")


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("examples")) as bench:
        bench.call("run", EXAMPLES / "campaign.yml", "--out", bench.out)
        yield bench


@pytest.mark.parametrize("name", ["resnet", "trainer", "accelerate", "deepspeed"])
def test_an_example_goes_through_a_cut_and_a_loss_and_is_counted_as_it_counts_itself(examples, name):
    trial = examples.trials()[name]
    assert (trial["valid"], trial["outcome"], trial["integrity"]) == (True, "completed", "identical")
    assert [(each["verified"], each["exposed"]) for each in trial["faults"]] == [(True, True)] * 2
    assert counted(examples, trial) == own_count(examples, trial)
    losses = [step["loss"] for step in examples.events_of(trial, "step") if step["source"] == "hook"]
    assert 0.5 < losses[0] < 2
    assert sum(losses[-10:]) < sum(losses[:10])
    assert trial["accuracy"] > 0.7
    assert "ibtestbed" not in log_of(examples, trial)


@pytest.mark.parametrize("script", ["hf_trainer.py", "deepspeed_zero3.py"])
def test_bits_are_flipped_in_a_users_program(bench, script):
    flips = [fault_at_step(5, "silent_corruption", "node3", rate="1%", bits="sign")]
    workload = {"name": "command", "command": f"torchrun {script}", "folder": str(EXAMPLES), "nodes": TWO}
    bench.finish(bench.start_run({"flips": flips}, steps=None, workload=workload))
    trial = bench.trials()["flips"]
    assert (trial["valid"], trial["outcome"], trial["integrity"]) == (True, "completed", "diverged")
    assert int(re.search(r"flipped (\d+) bits", log_of(bench, trial, 1))[1]) > 0


@pytest.mark.parametrize("launcher", ["torchrun", "python"])
def test_a_script_runs_with_two_ranks_on_each_node(bench, launcher):
    workload = {"name": "command", "command": f"{launcher} resnet_tqdm.py", "folder": str(EXAMPLES), "nodes": TWO}
    cut = {"cut": [fault_at_step(3, target="node1:2")]}
    bench.finish(bench.start_run(cut, steps=None, workload=workload | {"ranks_per_node": 2}))
    trial = bench.trials()["cut"]
    assert (trial["exposed"], trial["integrity"]) == (True, "identical")
    assert counted(bench, trial) == own_count(bench, trial) == (64, 4000)


@pytest.mark.parametrize("way", ["fsdp", "scaled", "gan", "phases", "compiled"])
def test_steps_are_counted_in_the_ways_that_people_train(bench, way):
    shutil.copy(Path(__file__).parents[1] / "programs/ways_to_train.py", bench.folder)
    bench.finish(
        bench.start_run(
            {}, steps=None, workload={"name": "command", "command": f"ways_to_train.py {way}", "nodes": TWO}
        )
    )
    trial = bench.trials()["baseline"]
    steps = bench.events_of(trial, "step")
    assert (trial["steps"], {step["samples"] for step in steps}) == (20, {16})
    assert steps[0]["loss"] == pytest.approx(float(re.search(r"first loss (\S+)", log_of(bench, trial))[1]))


def test_steps_that_a_restart_does_again_count_once(bench):
    shutil.copy(Path(__file__).parents[1] / "programs/resuming_ddp.py", bench.folder)
    workload = {"name": "command", "command": "torchrun resuming_ddp.py 120", "nodes": TWO}
    cut = {"cut": [fault_at_step(25, "blackhole", duration="8s")]}
    bench.finish(bench.start_run(cut, steps=None, workload=workload, protection="checkpoint"))
    trial = bench.trials()["cut"]
    assert (trial["outcome"], trial["steps"], trial["integrity"]) == ("restarted", 120, "identical")
    assert trial["lost_steps"] == len(bench.events_of(trial, "step")) - 120


SERVICE = """
import json, os, socket, sys, time

rank, address = int(os.environ["RANK"]), ("node1-ib0", 7000)
link = socket.create_server(address).accept()[0] if rank == 0 else socket.socket()
while rank and link.connect_ex(address):
    time.sleep(0.05)
print(sys.prefix, sys.argv[1])
start = time.monotonic()
for number in range(40):
    time.sleep(max(0, start + number / 10 - time.monotonic()))
    link.sendall(bytes(4000))
    assert link.recv(4000, socket.MSG_WAITALL)
    print(json.dumps({"request": number, "latency_s": time.monotonic() - start - number / 10, "right": True}))
"""


def test_a_service_in_the_users_own_venv_is_late_in_a_cut_and_owes_its_baselines_requests_when_killed(bench):
    venv.create(bench.folder / "env", symlinks=True)
    workload = {"name": "command", "command": f"python {bench.write('service.py', SERVICE)} {{seed}}", "nodes": TWO}
    scenarios = {"cut": [fault_at_step(5, duration="2s")], "kill": [fault_at_step(5, "node_down", "node3")]}
    bench.finish(
        bench.start_run(scenarios, steps=None, seed=7, workload=workload | {"python": "env", "deadline": "1s"})
    )
    cut, killed = bench.trials()["cut"], bench.trials()["kill"]
    assert f"{bench.folder}/env 7\n" in log_of(bench, cut)
    assert (cut["requests"]["due"], cut["requests"]["lost"], cut["accuracy"]) == (40, 0, 1)
    assert cut["availability"] == cut["timely_accuracy"] == 1 - cut["requests"]["late"] / 40 < 1
    assert (killed["outcome"], killed["requests"]["due"]) == ("failed", 40)
    assert killed["requests"]["lost"] == 40 - killed["steps"] > 0


def test_a_folder_that_the_nodes_lack_is_copied_to_them(cluster, tmp_path):
    """The test's folder is closed to the user who logs in, as if the home were not shared."""
    with cluster.bench(tmp_path) as bench:
        bench.write("hosts.json", cluster.inventory("student"))
        bench.write("steps.txt", "30")
        bench.write("it's mine.py", "import os\nprint(sorted(os.listdir()), open('steps.txt').read(), os.getcwd())")
        workload = {"name": "command", "command": ["it's mine.py"]}
        options = ["-i", "hosts.json", "--yes"]
        refused = bench.start_run({}, options, steps=None, workload=workload | {"python": "~/env"})
        assert "on node1: there is no /run/homes/student/env" in bench.finish(refused, code=2)
        bench.finish(bench.start_run({}, options, steps=None, workload=workload | {"python": "python3"}))
        trial = json.loads((bench.out / "summary.json").read_text())["trials"][0]
        for rank in (0, 1):
            names, rest = log_of(bench, trial, rank).split("]")
            assert ("steps.txt" in names, "hosts.json" in names, "'run'" in names) == (True, False, False)
            assert rest.startswith(" 30 /run/homes/student/.cache/ibtestbed/folders/")
