"""The runner and the Python interface, on a lab that plays back made-up trials."""

import json
import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
from typer.testing import CliRunner

import ibtestbed
from ibtestbed import records
from ibtestbed.cli.app import app
from ibtestbed.jobs import WORKLOADS
from ibtestbed.jobs.base import Workload
from ibtestbed.labs.provider import Session
from ibtestbed.labs.registry import LABS
from ibtestbed.labs.twin.provider import TwinProvider
from tests import madeup

CAMPAIGN = f"name: t\nworkload: {{steps: 101}}\nscenarios: [{{name: cut, faults: [{madeup.FAULT}]}}]"


class Playback(TwinProvider, Session):
    """Each attempt goes as the next word of `fates` says, and well once there are none."""

    fates, attempts, is_shared = (), (), False

    def describe(self, needs):
        twin = super().describe(needs)
        return replace(twin, lab=replace(twin.lab, is_shared=self.is_shared))

    def open(self, description):
        return nullcontext(description.lab)

    def influxdb(self, is_needed=False):
        return nullcontext()

    def session(self, lab, setup):
        return nullcontext(self)

    def prepared(self, trial):
        return nullcontext(partial(self.play, trial))

    def await_quiet(self, trial):
        self.attempts.append("wait")

    def play(self, trial, sink):
        fate = self.fates.pop(0) if self.fates else "well"
        self.attempts.append(trial.id[:3])
        made = madeup.record(
            trial, [0.1] * 100, [madeup.cut()] * len(trial.faults), died_at=10 if fate == "dead" else None
        )
        *events, ended = made.events
        if fate == "busy":
            events += [records.LoadMeasured(t=madeup.ORIGIN + n, span_s=1, cores=2, foreign_cores=2) for n in range(11)]
        if fate in ("broken", "interrupted"):
            ended = ended.model_copy(update={"ending": fate, "reason": "a node went away" * (fate == "broken")})
        for event in [*events, ended]:
            sink.record(event)
        if fate == "interrupted":
            raise KeyboardInterrupt


@pytest.fixture
def campaign(tmp_path, monkeypatch):
    monkeypatch.setenv("IBTESTBED_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("IBTESTBED_RERUNS", "2")
    monkeypatch.setitem(LABS, "playback", Playback)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.yml").write_text(CAMPAIGN)

    def load(*fates, is_shared=False, **options):
        for name, value in {"fates": list(fates), "attempts": [], "is_shared": is_shared}.items():
            monkeypatch.setattr(Playback, name, value)
        return ibtestbed.load_campaign("t.yml", lab="playback", **options)

    return load


def test_the_python_interface_prints_nothing_and_reports_its_progress(campaign, capfd, tmp_path):
    seen = []
    run = campaign().run("out", junit="junit.xml", progress=seen.append)
    assert (run.passed, run.path, tuple(capfd.readouterr())) == (True, tmp_path / "out", ("", ""))
    assert {"summary.json", "report.html"} <= {file.name for file in run.path.iterdir()}
    assert 'tests="2"' in (tmp_path / "junit.xml").read_text()
    assert [each.step for each in seen if each.trial == "002-cut-r1" and each.activity == "running"] == [*range(1, 102)]
    stages = list(dict.fromkeys((each.trials_done, each.trials_total, each.activity) for each in seen))
    assert stages == [
        (0, 2, "preparing"),
        (0, 2, "running"),
        (1, 2, "preparing"),
        (1, 2, "running"),
        (2, 2, "analysing"),
    ]


@pytest.mark.parametrize(("trial", "attempts"), [("001-baseline-r1", ["001"]), ("002-cut-r1", ["001", "002"])])
def test_a_callback_that_raises_stops_the_run_once_the_trial_in_hand_is_kept(campaign, trial, attempts):
    seen = []

    def progress(now):
        seen.append(now)
        if (now.trial, now.step) == (trial, 5):
            raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        campaign().run("out", progress=progress)
    assert (Playback.attempts, seen[-1].step) == (attempts, 5)
    assert list(ibtestbed.read_run("out").trials["valid"]) == [True] * len(attempts)


def test_a_workload_with_no_program_is_refused_as_its_campaign_is_loaded(campaign, monkeypatch, tmp_path):
    monkeypatch.setitem(WORKLOADS, "idle", type("Idle", (Workload,), {}))
    (tmp_path / "t.yml").write_text("name: t\nworkload: {name: idle}")
    with pytest.raises(TypeError, match=r"Idle .*program"):
        campaign()


def test_a_disturbed_trial_is_run_again_after_a_wait(campaign, caplog):
    run = campaign("well", "busy").run("out")
    assert Playback.attempts == ["001", "002", "wait", "002"]
    assert (list(run.trials["attempt"]), list(run.trials["disturbed"])) == ([1, 2], [False, False])
    assert [(each.name, each.levelno) for each in caplog.records] == [("ibtestbed", logging.WARNING)]


def test_a_machine_that_stays_busy_is_not_waited_for_again(campaign):
    run = campaign(*["busy"] * 6).run("out")
    assert Playback.attempts == ["001", "wait", "001", "wait", "001", "002", "002", "002"]
    assert list(run.trials["disturbed"]) == [True, True]


def test_three_broken_trials_in_a_row_stop_the_run_and_two_do_not(campaign):
    with pytest.raises(ibtestbed.LabError, match="failed in 3 trials in a row: a node went away"):
        campaign("broken", "broken", "well", "broken", "broken", "broken", repeats=4).run("out")
    assert len(Playback.attempts) == 6


def test_a_first_baseline_that_dies_stops_the_run_and_a_later_one_does_not(campaign):
    with pytest.raises(ibtestbed.LabError, match="001-baseline-r1"):
        campaign("dead", repeats=2).run("first")
    assert Playback.attempts == ["001"]
    with pytest.raises(ibtestbed.LabError, match="003-baseline-r2"):
        campaign("well", "well", "dead", repeats=2).run("later")
    assert Playback.attempts == ["001", "002", "003", "004"]


def test_an_interrupted_run_is_published_and_resumes_with_a_fresh_baseline(campaign, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        campaign("well", "interrupted").run("out")
    assert [trial["valid"] for trial in json.loads((tmp_path / "out/summary.json").read_text())["trials"]] == [
        True,
        False,
    ]
    again = campaign()
    assert "1 of 3 trials are finished already." in again.dry_run("out", resume=True)
    assert Playback.attempts == []
    assert again.run("out", resume=True).passed
    assert Playback.attempts == ["003", "002"]


@pytest.mark.parametrize(("answer", "attempts"), [("y", ["001", "002"]), ("", []), (EOFError, [])])
def test_on_a_shared_lab_it_shows_the_blast_radius_and_asks(campaign, monkeypatch, tmp_path, answer, attempts):
    asked = []

    def ask(prompt):
        asked.append(prompt)
        if answer is EOFError:
            raise EOFError
        return answer

    monkeypatch.setattr("builtins.input", ask)
    with nullcontext() if attempts else pytest.raises(ibtestbed.InputError, match=r"[Nn]othing was touched"):
        campaign(is_shared=True).run("out")
    assert (Playback.attempts, (tmp_path / "out").exists()) == (attempts, bool(attempts))
    assert "Blast radius:\n  cut: link_down on leaf1:5 for 3.00 s" in asked[0]
    assert campaign(is_shared=True).run("agreed", yes=True).passed
    assert len(asked) == 1


def test_a_link_beside_the_campaign_that_cannot_be_followed_is_passed_over(campaign, tmp_path):
    (tmp_path / "other.yml").symlink_to("x" * 300)
    assert campaign().name == "t"


def test_the_twin_asks_for_no_password(tmp_path, monkeypatch):
    monkeypatch.setenv("IBTESTBED_HOME", str(tmp_path))
    monkeypatch.setattr("typer.prompt", lambda *_, **__: pytest.fail("it asked"))
    assert "demo is valid" in CliRunner().invoke(app, ["validate", "demo", "-K", "--ask-vault-pass"]).output


@pytest.mark.parametrize("junit", ["out", "out/run.json", "out/summary.json", "out/trials/001/events.jsonl", "t.yml/j"])
def test_a_junit_file_may_not_take_the_place_of_the_record(campaign, tmp_path, junit):
    with pytest.raises(ibtestbed.InputError, match="--junit"):
        campaign().run("out", junit=junit)
    assert not (tmp_path / "out").exists()
    campaign().run("out", junit="out/logs/junit.xml")
    refused = CliRunner().invoke(app, ["report", "out", "--junit", junit])
    assert isinstance(refused.exception, ibtestbed.InputError)
    assert ibtestbed.read_run("out").passed


def test_a_wrong_argument_is_named_before_anything_is_made(campaign, tmp_path):
    for options, message in [
        ({"repeats": 0}, "repeats must be"),
        ({"repeats": "3"}, "and is '3'"),
        ({"only": [1]}, "unknown scenario '1'"),
        ({"inventory": "i.yml"}, "its own inventory"),
    ]:
        with pytest.raises(ibtestbed.InputError, match=message):
            campaign(**options)
    with pytest.raises(ibtestbed.InputError, match="`progress` must be a function"):
        campaign().run("out", progress=True)
    assert not (tmp_path / "out").exists()
