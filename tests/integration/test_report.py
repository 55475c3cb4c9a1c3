import math

from ibtestbed.report.publish import publish
from tests import madeup


def test_names_stay_text_and_a_dead_job_with_a_nan_loss_is_drawn(tmp_path, open_report):
    name = "</script><img src=x onerror=alert(1)> {{ 7*7 }}"
    plan = madeup.plan(name=repr(name))
    dead = madeup.record(plan.trials[1], [0.1] * 20, [madeup.cut()], died_at=5, loss=math.nan)
    publish(
        madeup.write(tmp_path, plan, madeup.record(plan.trials[0], [0.1] * 100), madeup.with_traffic(dead, {"leaf1:1"}))
    )
    page, problems = open_report(tmp_path / "report.html")
    page.wait_for_function("document.querySelectorAll('.chart.js-plotly-plot').length === 4")
    finding = page.locator(".finding").nth(1).inner_text()
    assert finding.startswith(name)
    assert "The job failed after 21 steps" in finding
    assert "throughput was 20% of the baseline's" in finding
    assert "not seen to recover" in finding
    assert page.locator("img").count() == 0
    assert problems == []
