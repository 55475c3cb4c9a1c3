"""The report: one file that needs no network."""

import base64
import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np
from plotly.offline import get_plotlyjs

from ibtestbed.analysis.digest import Digest, Draw
from ibtestbed.analysis.effects import MEASURES
from ibtestbed.analysis.summary import Summary, TrialSummary
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.campaign.plan import Plan
from ibtestbed.fabric.topology import Topology
from ibtestbed.report import (
    advice,
    charts,
    detection,
    fabric_map,
    gate,
    interactive,
    methods,
    plots,
    table,
    vulnerability,
)
from ibtestbed.report.findings import findings, run_warnings
from ibtestbed.report.templating import template
from ibtestbed.store.records import RunInfo

_MOST_MAPS = 4  # For each trial.
_MOST_OPEN = 40  # In a longer run, each trial is compressed until its reader opens it.


def trial_drawer(plan: Plan) -> Draw:
    return partial(_draw_trial, len(plan.trials) > _MOST_OPEN)


def _draw_trial(
    is_packed: bool, trial: TrialSummary, timeline: Timeline, baseline: Timeline | None, topology: Topology
) -> str:
    effective = [fault for fault in timeline.faults if "effective" in fault.phases_s and fault.cables]
    losses = timeline.steps.losses(0)
    map_width, positions = fabric_map.lay_out(topology)
    drawn = template("trial.html").render(
        own=trial,
        job=timeline.trial.job,
        figures=[charts.timeline_figure(timeline, baseline), charts.behaviour_figure(timeline, baseline)],
        maps=[fabric_map.fault_map(timeline, fault, topology) for fault in effective[:_MOST_MAPS]],
        maps_left_out=len(effective[_MOST_MAPS:]),
        first_nonfinite_step=next(map(int, losses.steps[~np.isfinite(losses.values)]), None),
        topology=topology,
        positions=positions,
        map_width=map_width,
    )
    return base64.b64encode(zlib.compress(drawn.encode(), 4)).decode() if is_packed else drawn


def render(info: RunInfo, summary: Summary, read: Sequence[Digest]) -> str:
    by_id, retries = {each.trial.id: each for each in read}, plots.of_retries(summary)
    return template("report.html").render(
        info=info,
        summary=summary,
        topology=info.plan.topology,
        started=methods.started(info),
        anchors={title: f"trials-{number}" for number, title in enumerate(summary.groups, 1)},
        advice=advice.advise(summary, info.plan),
        run_warnings=list(run_warnings(summary)),
        tally=gate.tally(summary),
        too_few=advice.on_repeats(summary),
        measures=MEASURES.values(),
        heat_maps=vulnerability.heat_maps(summary),
        rankings=vulnerability.rankings(summary),
        doses=[(plot.title, interactive.figure(plot)) for plot in plots.dose_responses(summary)],
        searches=[
            (s.title, advice.describe_search(s), interactive.figure(plots.of_search(s))) for s in summary.searches
        ],
        retries=interactive.figure(retries) if retries else None,
        findings=findings(summary, by_id),
        headings=table.COLUMNS,
        rows=table.rows(summary),
        detection=detection.matrix(summary),
        detectors=detection.DETECTORS,
        methods=methods.methods(info, summary),
        digests=by_id,
        is_packed=len(info.plan.trials) > _MOST_OPEN,
        colours={"job": charts.JOB, "hit": charts.HIT, "quiet": charts.QUIET},
        plotly=get_plotlyjs(),
    )
