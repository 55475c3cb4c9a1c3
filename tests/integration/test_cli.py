import subprocess
import sys

import pytest

from ibtestbed import paths
from ibtestbed.fabric.builtin import TOPOLOGIES
from ibtestbed.labs.twin import provider
from ibtestbed.nodes.ansible import Ansible, PlaybookError


@pytest.mark.parametrize("command", ["validate", "run"])
def test_bad_input_exits_2_before_anything_starts(bench, command):
    text = (paths.DATA / "campaigns/demo.yml").read_text().replace("rate: 5%", "rate: 140%")
    (bench.folder / "bad.yml").write_text(text)
    assert "bad.yml, line 16: rate: '140%' is more than the whole" in bench.call(command, "bad.yml", code=2)
    assert [file.name for file in bench.folder.iterdir()] == ["bad.yml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "dmeo"], "did you mean 'demo'"),
        (["run", "missing.yml"], "Cannot read missing.yml"),
        (["run", "demo", "--only", "[b]host"], "'[b]host'; did you mean"),
        (["run", "demo", "--out", "/dev/null/run"], "is a file"),
        (["run", "demo", "--resume"], "--resume needs --out"),
        (["faults", "latnecy"], "did you mean 'latency'"),
        (["report", "."], "not a run folder"),
        (["lab", "up", "--topology", "leafspine"], "did you mean 'leaf-spine'"),
        (["lab", "exec", "nod1", "--", "true"], "did you mean 'node1'"),
    ],
)
def test_a_wrong_argument_exits_2(bench, arguments, message):
    assert message in bench.call(*arguments, code=2)
    assert list(bench.folder.iterdir()) == []


def test_init_writes_a_valid_campaign_and_overwrites_nothing(bench):
    bench.call("init", "study")
    assert "is valid" in bench.call("validate", "study/campaign.yml")
    (bench.folder / "study/campaign.yml").write_text("mine")
    bench.call("init", "study", code=2)
    assert (bench.folder / "study/campaign.yml").read_text() == "mine"


def test_exec_with_no_lab_uses_a_throwaway_and_passes_words_and_the_exit_code(bench):
    output = bench.on("node2", "sh", "-c", 'hostname; pwd; echo "$0"; ibstat -l; exit 7', "$(a  b)", code=7)
    assert output.splitlines()[:3] == ["node2", str(bench.folder), "$(a  b)"]
    assert "ibsim0" in output
    assert "No lab is up" in bench.call("lab", "status")
    assert bench.processes() == []


def test_a_system_that_refuses_user_namespaces_is_named_as_the_cause(bench):
    script = 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"'
    argv = ["unshare", "--map-root-user", "sh", "-c", script, "sh", sys.executable, "-m", "ibtestbed", "lab", "up"]
    done = subprocess.run(argv, env=bench.env, capture_output=True, text=True, check=False)
    assert done.returncode == 3
    assert "sudo sysctl user.max_user_namespaces=" in done.stderr
    assert bench.processes() == []


def test_text_stays_text_in_ansible_and_the_next_call_inherits_none_of_it(bench, monkeypatch):
    monkeypatch.setenv("IBTESTBED_HOME", bench.env["IBTESTBED_HOME"])
    words = ["{{ 7 * 7 }}", "5", "no", "a: b"]
    play = {"hosts": "node1", "gather_facts": False, "tasks": [{"debug": {"msg": "{{ words }}"}}]}
    with provider.standing_or_throwaway(TOPOLOGIES["leaf-spine"]) as lab:
        ansible = Ansible(lab.inventory, bench.folder / "log")
        ((_, result),) = ansible.play([play], {"words": words})
        with pytest.raises(PlaybookError, match="'words' is undefined"):
            ansible.play([play], {})
    assert result["msg"] == words
