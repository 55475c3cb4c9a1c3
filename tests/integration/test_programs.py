"""The workloads by themselves, on loopback in a namespace of their own."""

import importlib
import json
import math
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ibtestbed import paths
from ibtestbed.analysis.trials import TOLERANCE

pytestmark = pytest.mark.slow

ALONE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "sh", sys.executable]
ENV = {"PATH": paths.search_path(), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
PARALLELISMS = ["ddp", "fsdp", "pipeline", "tensor"]


def merged(output):
    """The last value of each key."""
    return {key: value for line in output.splitlines() if line[:1] == "{" for key, value in json.loads(line).items()}


@pytest.fixture(scope="module")
def run():
    argv = [*ALONE, Path(__file__).parents[1] / "forked.py"]
    with subprocess.Popen(argv, env=ENV, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run(ranks, *arguments, code=0):
            print(json.dumps([ranks, *map(str, arguments)]), file=server.stdin, flush=True)
            codes, outputs = json.loads(server.stdout.readline())
            assert codes == [code] * ranks, outputs
            return outputs

        yield run


@pytest.mark.parametrize("model", ["mlp", "cnn", "gpt"])
def test_each_parallelism_matches_one_process(run, model):
    common = [f"--model={model}", "--width=24", "--steps=10"]
    wanted = merged(run(1, "reference", *common, "--batch-size=12")[0])
    for parallelism in PARALLELISMS:
        ranks = list(map(merged, run(3, "train", *common, "--batch-size=4", f"--parallelism={parallelism}")))
        assert len({rank["weights_sha256"] for rank in ranks}) == 1, parallelism
        distance = math.dist(ranks[0]["weights_sketch"], wanted["weights_sketch"])
        assert distance < TOLERANCE * math.hypot(*wanted["weights_sketch"]), parallelism
        assert ranks[0]["held_out_loss"] == pytest.approx(wanted["held_out_loss"], rel=1e-4)


@pytest.mark.parametrize("parallelism", PARALLELISMS)
def test_a_resumed_run_ends_with_the_uninterrupted_runs_weights(run, tmp_path, parallelism):
    """It stopped as it saved step 6: one rank has that, one has half of it, and one has not begun."""
    job = [3, "train", "--model=gpt", f"--parallelism={parallelism}", "--checkpoint-every=3"]
    whole = run(*job, "--steps=7", "--checkpoints", tmp_path / "whole")
    run(*job, "--steps=4", "--checkpoints", tmp_path / "cut")
    shutil.copy(tmp_path / "whole/rank0/6.pt", tmp_path / "cut/rank0")
    (tmp_path / "cut/rank1/draft").write_bytes((tmp_path / "whole/rank1/6.pt").read_bytes()[:999])
    resumed = run(*job, "--steps=7", "--checkpoints", tmp_path / "cut")
    assert [merged(line)["step"] for line in resumed[1].splitlines() if '"step"' in line] == [4, 5, 6, 7]
    assert [merged(each)["weights_sha256"] for each in resumed] == [merged(each)["weights_sha256"] for each in whole]
    assert sorted(file.name for file in (tmp_path / "cut").glob("*/*")) == ["6.pt"] * 3
    if parallelism == "ddp":
        assert "another job" in run(*job, "--seed=2", "--checkpoints", tmp_path / "cut", code=2)[0]


def test_the_gpt_learns_from_the_text(run):
    learnt = merged(run(1, "train", "--model=gpt", "--steps=120", "--batch-size=16", "--evaluate-every=999")[0])
    assert learnt["held_out_loss"] < 2.7, "letter frequencies alone give over 3"
    assert learnt["accuracy"] > 0.25


def table():
    draws = random.Random(1)
    rows = [(draws.gauss(kind, 0.2), draws.gauss(0, 50), "cat" if kind else "dög") for kind in [0, 1] * 40]
    return "".join(f"{a:.3f},{b:.1f},{label}\n" for a, b, label in rows)


def test_a_users_table_as_spreadsheets_save_it(run, tmp_path):
    moved = "".join(f'"{label}", {a}, {b}\n' for a, b, label in (line.split(",") for line in table().splitlines()))
    results = []
    for text in [
        table(),
        f"\ufeffa,b,kind\n{table()},,\n\n".replace("\n", ",\r\n").replace(",", ";"),
        f"Label,1,2\n{moved}",
        ",target,a,b\n" + "".join(f"{number},{line}\n" for number, line in enumerate(moved.splitlines())),
    ]:
        (tmp_path / "mine.CSV").write_bytes(text.encode())
        results.append(merged(run(1, "train", "--steps=30", "--data", tmp_path)[0]))
    assert len({result["weights_sha256"] for result in results}) == 1
    assert results[0]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("content", "model", "message"),
    [
        (table().replace(",", ";").replace(".", ",").encode(), "mlp", "write decimals with a point"),
        (f"{table()}1,oops,cat".encode(), "mlp", "line 81: 'oops' is not a number"),
        (f"{table()}1,cat".encode(), "mlp", "line 81: 2 columns"),
        (f"{table()}1,2,cow".encode(), "mlp", "'cow' has 1"),
        (f"{table()}1,2,NA".encode(), "mlp", "line 81: 'NA' stands for no label"),
        (b"a,b\n1,0.1\n2,0.2\n3,0.3\n", "mlp", "has no label: the values of the column 'b' hardly repeat"),
        (table().encode("utf-16"), "mlp", "not in UTF-8"),
        (table().encode(), "cnn", "square image"),
        (b"text,label\nhello,a\n", "gpt", "too little text"),
    ],
    ids=range(9),
)
def test_bad_data_is_refused_with_its_place(run, tmp_path, content, model, message):
    (tmp_path / "mine.csv").write_bytes(content)
    assert message in run(1, "train", f"--model={model}", "--data", tmp_path, code=2)[0]


def test_a_users_text(run, tmp_path):
    (tmp_path / "rhyme.txt").write_text("the cable is cut and the job goes on\n" * 60)
    assert merged(run(1, "train", "--model=gpt", "--steps=60", "--data", tmp_path)[0])["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (["train.py", "--steps=3"], '"weights_sha256"'),
        (["infer.py", "--duration=0.1"], '"right"'),
        (["collective.py", "--steps=1"], '"collectives"'),
    ],
    ids=["train", "infer", "collective"],
)
def test_each_workload_runs_under_plain_torchrun(arguments, wanted):
    argv = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", *arguments]
    done = subprocess.run([*ALONE, *argv], env=ENV, cwd=paths.DATA / "workloads", capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(wanted)) == (0, 2), done.stderr


@pytest.mark.parametrize(
    "table",
    [
        'text,label\n"a, b",Good\nc,bad\nd,Good\ne,bad\n',
        '\ufeffMy reviews,,\r\nid,Review,Label\r\n1,"a, b",Good\r\n2,c,bad\r\n,,\r\n3,d,good\r\n4,e,BAD\r\n',
        "label;sentence\nGood;a, b\nbad;c\nGood;d\nbad;e\n",
        "text\tverdict\na, b\tGood\nc\tbad\nd\tGood\ne\tbad\n",
    ],
    ids=["plain", "titled", "semicolons", "tabs"],
)
def test_labelled_text_as_spreadsheets_save_it(tmp_path, monkeypatch, table):
    monkeypatch.syspath_prepend(paths.DATA / "workloads")
    (tmp_path / "mine.csv").write_bytes(table.encode())
    assert importlib.import_module("textfiles").labelled_texts(tmp_path) == (
        ["a, b", "c", "d", "e"],
        ["Good", "bad"] * 2,
    )
