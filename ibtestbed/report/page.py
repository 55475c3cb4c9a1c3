"""The report: one file that needs no network."""

from datetime import UTC, datetime

import numpy as np
from plotly.offline import get_plotlyjs

from ibtestbed.analysis.summary import Summary
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.report import charts, detection, fabric_map, table
from ibtestbed.report.findings import findings
from ibtestbed.report.templating import template
from ibtestbed.store.records import RunInfo

_MOST_MAPS = 4  # For each trial.


def render(info: RunInfo, summary: Summary, timelines: list[Timeline]) -> str:
    topology = info.plan.topology
    map_width, positions = fabric_map.lay_out(topology)
    by_id = {timeline.trial.id: timeline for timeline in timelines}
    trials = []
    for trial in summary.trials:
        timeline = by_id[trial.id]
        effective = [fault for fault in timeline.faults if "effective" in fault.phases_s and fault.cables]
        losses, baseline = timeline.steps.losses(0), by_id.get(trial.baseline_id)
        trials.append(
            {
                "summary": trial,
                "job": timeline.trial.job,
                "figure": charts.timeline_figure(timeline, baseline),
                "behaviour": charts.behaviour_figure(timeline, baseline),
                "maps": [fabric_map.fault_map(timeline, fault, topology) for fault in effective[:_MOST_MAPS]],
                "maps_left_out": len(effective[_MOST_MAPS:]),
                "first_nonfinite_step": next(map(int, losses.steps[~np.isfinite(losses.values)]), None),
            }
        )
    return template("report.html").render(
        info=info,
        summary=summary,
        started=f"{datetime.fromtimestamp(info.started, UTC):%Y-%m-%d %H:%M} UTC",
        findings=findings(summary, by_id, topology),
        headings=table.COLUMNS,
        rows=table.rows(summary),
        detection=detection.matrix(summary),
        detectors=detection.DETECTORS,
        trials=trials,
        topology=topology,
        positions=positions,
        map_width=map_width,
        colours={"job": charts.JOB, "hit": charts.HIT, "quiet": charts.QUIET},
        plotly=get_plotlyjs(),
    )
