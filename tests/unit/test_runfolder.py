import json
import math

import pytest

from ibtestbed.errors import InputError
from ibtestbed.report.publish import publish
from tests import madeup


@pytest.fixture
def folder(tmp_path):
    plan = madeup.plan(steps=3)
    return madeup.write(tmp_path / "run", plan, madeup.record(plan.trials[0], [0.1, 0.1], loss=math.nan))


def events_file(folder):
    return next(folder.path.glob("trials/*/events.jsonl"))


def test_the_plan_and_a_nan_come_back_from_strict_json(folder):
    for line in events_file(folder).read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    info = folder.info()
    assert info.plan == madeup.plan(steps=3)
    assert math.isnan(next(folder.trials(info)).events[1].loss)


def test_a_last_line_that_was_cut_short_loses_only_itself(folder):
    whole = next(folder.trials(folder.info())).events
    events_file(folder).write_bytes(events_file(folder).read_bytes()[:-9])
    assert len(next(folder.trials(folder.info())).events) == len(whole) - 1
    assert publish(folder).trials[0].invalid_reason == "the run was interrupted"


def test_damage_elsewhere_is_named(folder):
    events_file(folder).write_text(events_file(folder).read_text().replace('"rank":1', '"rank":', 1))
    with pytest.raises(InputError, match=r"events\.jsonl, line 3 is damaged"):
        publish(folder)


def test_a_later_format_is_refused(folder):
    file = folder.path / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="format 2"):
        folder.info()


def test_a_run_is_not_overwritten_even_by_one_that_checked_first(folder):
    before = (folder.path / "run.json").read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        folder.create(madeup.info(madeup.plan()), "", {})
    assert (folder.path / "run.json").read_bytes() == before


def test_a_run_with_no_trial_gives_a_report(tmp_path):
    folder = madeup.write(tmp_path, madeup.plan())
    assert publish(folder).trials == []
    assert "0 of 2 trials were started" in (tmp_path / "report.html").read_text()
