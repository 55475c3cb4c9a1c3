import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibtestbed import paths, units
from ibtestbed.errors import InputError
from ibtestbed.labs.twin.provider import scope
from tests.plans import load

GOOD = """\
name: study
workload: {name: train, nodes: [node1, node2, node3], steps: 600}
transport: {path: ip, timeout: 30s}
repeats: 2
seed: 7
scenarios:
  - name: cut
    faults:
      - {kind: link_down, target: "leaf1:5", at: 2s, duration: 3s}
    expect: {outcome: completed, recovery_s: {max: 2}}
  - name: lossy
    faults:
      - kind: packet_loss
        target: node1
        rate: 1%
        at: 2s
        duration: 500ms
"""


def plan_of(text, find_scope=scope, only=()):
    return load(text if isinstance(text, bytes) else text.encode(), "c.yml", find_scope, only).plan


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("repeats:", "repeat:", 4, ["'repeat'", "mean 'repeats'"]),
        ("steps:", "stpes:", 2, ["'stpes'", "mean 'steps'"]),
        ("steps: 600", "steps:600", 2, ["mean 'steps'", "space"]),
        ("duration: 500ms", "durration: 500ms", 17, ["'durration'", "mean 'duration'"]),
        ("kind: packet_loss", "knd: packet_loss", 13, ["'knd'", "mean 'kind'"]),
        ("link_down", "link_dwon", 9, ["'link_dwon'", "mean 'link_down'"]),
        ("target: node1", "target: nod1", 14, ["'nod1'", "mean 'node1'"]),
        ("leaf1:5", "leaf1:9", 9, ["'leaf1:9'", "mean 'leaf1"]),
        ("node3]", "node9]", 2, ["'node9'", "mean 'node"]),
        ("node3]", "node1]", 2, ["repeated node 'node1'"]),
        ("seed: 7", "seed: 7\nrepeats: 3", 6, ["repeated key 'repeats'", "line 4"]),
        ("at: 2s, ", "at: 2s, at: 1s, ", 9, ["repeated key 'at'"]),
        ("500ms", "5sec", 17, ["'sec'", "mean 's'"]),
        ("500ms", "5m", 17, ["'m'", "mean 'min'"]),
        ("500ms", "5", 17, ["no unit", "mean '5s'"]),
        ("500ms", "0,5s", 17, ["'0,5s'", "point"]),
        ("500ms", "-1s", 17, ["'-1s'", "negative"]),
        ("500ms", "0s", 17, ["more than 0s"]),
        ("1%", "140%", 15, ["'140%'", "100%"]),
        ("1%", "5", 15, ["mean '5%'"]),
        ("1%", "{sweep: [1%, 200%]}", 15, ["'200%'"]),
        ("1%", "{sweep: [1%, 1%]}", 15, ["twice"]),
        ("1%", "[1%, 2%]", 15, ["write {sweep: [...]}"]),
        ("1%", "{sweep: []}", 15, ["a sweep is"]),
        ("1%", "{sweep: 1%}", 15, ["a sweep is"]),
        ("1%", "{ramp: [1%]}", 15, ["a ramp is"]),
        ("500ms", "{ramp: [1s, 2s]}", 17, ["not a strength"]),
        ("target: node1", "target: {sweep: [node1, nod2]}", 14, ["mean 'node2'", "(in the case target=nod2)"]),
        ("seed: 7", "seed: {sweep: [1, 2]}", 5, ["can be swept"]),
        ("at: 2s, ", "", 9, ["missing key 'at'"]),
        ("at: 2s, ", "at: 2s, at_step: 5, ", 9, ["either 'at' or 'at_step'"]),
        ("at: 2s, ", "at_step: 600, ", 9, ["the job ends at step 600"]),
        ("at: 2s, ", "at: 2s, every: 5s, ", 9, ["needs 'count' or 'until'"]),
        ("at: 2s, ", "at: 2s, count: 5, ", 9, ["needs 'every'"]),
        ("at: 2s, ", "at: 2s, every: 1s, until: 1s, ", 9, ["later than 'at'"]),
        ("        rate: 1%\n", "", 13, ["missing key 'rate'"]),
        ("name: train", "name: trian", 2, ["'trian'", "mean 'train'"]),
        ("path: ip", "path: verb", 3, ["'verb'", "mean 'verbs'"]),
        ("completed", "complete", 10, ["'complete'", "mean 'completed'"]),
        ("recovery_s", "recovery", 10, ["'recovery'", "mean 'recovery_s'"]),
        ("{max: 2}", "{max: 2%}", 10, ["'%'"]),
        ("{max: 2}", "2", 10, ["recovery_s", "keys and values"]),
        ("repeats: 2", "repeats: many", 4, ["'many'", "whole number"]),
        ("repeats: 2", "repeats: 0", 4, ["'0'", "1"]),
        ("name: lossy", "name: cut", 11, ["repeated scenario name 'cut'"]),
        ("name: lossy", "name: baseline", 11, ["'baseline'"]),
        ("seed: 7", "topology: leafspine", 5, ["'leafspine'", "mean 'leaf-spine'"]),
        ("seed: 7", "seed:\N{NO-BREAK SPACE}7", 5, ["no-break space"]),
        ("        rate", "\trate", 15, ["tabs"]),
        ("        rate", "       rate", 15, ["indented as far as the others"]),
        (
            "3s}",
            "3s}\n      - {kind: link_degrade, target: 'spine1:1', width: 1x, at: 4s, duration: 1s}",
            9,
            ["the link at leaf1:5"],
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, line, words):
    with pytest.raises(InputError) as refusal:
        plan_of(GOOD.replace(old, new, 1))
    assert str(refusal.value).startswith(f"c.yml, line {line}: ")
    assert "\n" not in str(refusal.value)
    for word in words:
        assert word in str(refusal.value)


@pytest.mark.parametrize(
    "content",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("\n", "  \n").rstrip(),
        f"---\n{GOOD}\n---\n",
        GOOD.replace('"leaf1:5"', "leaf1:5"),
        GOOD.replace("500ms", "0.5 s").replace("1%", "0.01").replace("600", '"600"'),
        GOOD.replace("- {kind: link_down", "- &cut {kind: link_down").replace("        at: 2s\n", "        <<: *cut\n"),
        GOOD.replace("500ms", "500000us").replace("3s}", "3e3 ms}").replace("1%", "1e-2"),
    ],
    ids=["bom", "utf-16", "crlf", "spaces", "markers", "unquoted", "spellings", "merge", "exponents"],
)
def test_a_file_as_people_save_it_gives_the_same_plan(content):
    assert plan_of(content) == plan_of(GOOD)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("- a\n- b", "keys and values"),
        (GOOD.replace("study", "étude").encode("cp1252"), "not UTF-8"),
        (f"{GOOD}---\n{GOOD}", "second document"),
        (GOOD + "#" * 300_000, "256 KiB"),
        ("[" * 100_000, "nested"),
        ("a: &a [*a]", "aliases"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
    ],
    ids=["empty", "list", "cp1252", "two", "large", "deep", "cycle", "bomb"],
)
def test_a_file_that_is_no_campaign_is_refused_with_the_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        plan_of(content)


@given(st.integers(0, len(GOOD)), st.integers(0, 12), st.text("{}[]:,-&*!%'\"\n 019ax<?", max_size=5))
def test_any_slip_gives_a_plan_or_a_message(start, length, typed):
    try:
        outcome = plan_of(GOOD[:start] + typed + GOOD[start + length :]).trials[0].scenario
    except InputError as error:
        outcome = str(error)
    assert re.match(r"baseline|c\.yml", outcome)


def test_each_repeat_has_its_own_seed_and_baseline():
    trials = plan_of(GOOD).trials
    assert [(t.scenario, t.repeat, t.workload_seed) for t in trials] == [
        (scenario, repeat, 6 + repeat) for repeat in (1, 2) for scenario in ("baseline", "cut", "lossy")
    ]
    assert [t.baseline_id for t in trials] == [trials[0].id] * 3 + [trials[3].id] * 3
    assert len({t.fault_seed for t in trials}) == len({t.id for t in trials}) == 6


def test_an_override_keeps_the_other_keys_and_gets_its_own_baseline():
    text = GOOD.replace("repeats: 2", "") + "    workload: {steps: 50}\n    transport: {timeout: 5s}\n"
    _, cut, baseline, lossy = plan_of(text).trials
    assert (lossy.job.steps, lossy.job.nodes, lossy.job.hang_limit_s) == (50, ("node1", "node2", "node3"), 15)
    assert (lossy.baseline_id, lossy.job) == (baseline.id, baseline.job)
    assert cut.job != lossy.job
    assert plan_of(load(text.encode(), "c.yml", scope).resolved_text) == plan_of(text)


def test_only_keeps_a_scenario_and_its_baseline():
    assert [trial.scenario for trial in plan_of(GOOD, only=["lossy"]).trials] == ["baseline", "lossy"] * 2
    with pytest.raises(InputError, match="did you mean 'lossy'"):
        plan_of(GOOD, only=["losy"])


def test_a_fault_that_the_lab_cannot_produce_is_refused():
    with pytest.raises(InputError, match="line 13: this lab cannot produce 'packet_loss'"):
        plan_of(GOOD, lambda topology: replace(scope(topology), mechanisms=["ibportstate"]))


@pytest.mark.parametrize("name", ["no", "2026", "1.10", "../../etc", "{{ 7 * 7 }} $(x)", "研究", "👩\u200d🎨"])
def test_a_name_stays_text_and_out_of_paths(name):
    trial = plan_of(GOOD.replace("name: cut", f"name: {name!r}" if "{" in name else f"name: {name}")).trials[1]
    assert trial.scenario == name
    assert re.fullmatch(r"002-[a-z0-9-]+-r1", trial.id)


@pytest.mark.parametrize("file", sorted((paths.DATA / "campaigns").glob("*.yml")), ids=lambda file: file.name)
def test_a_shipped_campaign_resolves_to_the_same_plan(file):
    loaded = load(file.read_bytes(), file.name, scope)
    assert plan_of(loaded.resolved_text) == loaded.plan


@given(st.floats(1e-9, 1))
def test_quantities_are_written_back_exactly(value):
    assert units.parse_seconds(units.exact(value, "s")) == value
    assert units.parse_share(units.exact(value, "%", 100)) == value
