"""A trial's timeline, as a figure for plotly.js."""

import html
from typing import Any

import numpy as np

from ibtestbed.analysis.progress import Floats
from ibtestbed.analysis.timeline import Timeline

JOB, HIT, QUIET = "#1f6fb2", "#c8372d", "#9aa5b1"
_MOST_POINTS = 1500
_STEP_TICKS_MS = [digit * 10**power for power in range(7) for digit in (1, 3)]


def _trace(x: Floats, y: Floats, axis: str, name: str, colour: str, **style: object) -> dict[str, Any]:
    """A long series keeps the highest point of each stretch, so that no stall is smoothed away."""
    stride = max(1, -(-len(y) // _MOST_POINTS))
    kept = [start + int(np.argmax(y[start : start + stride])) for start in range(0, len(y), stride)]
    return {
        "x": [round(float(x[index]), 3) for index in kept],
        "y": [float(f"{y[index]:.4g}") if np.isfinite(y[index]) else None for index in kept],
        "yaxis": axis,
        "name": html.escape(name),  # plotly.js reads tags in its labels.
        "mode": "lines",
        "line": {"color": colour, "width": 1.3, **style},
        "showlegend": False,
    }


def timeline_figure(timeline: Timeline, baseline: Timeline | None) -> dict[str, Any]:
    traces = []
    shown = [(baseline, "baseline", QUIET)] if baseline and baseline is not timeline else []
    for each, name, colour in [*shown, (timeline, "this trial", JOB)]:
        at_s = each.progress.finished_s
        traces.append(
            _trace(at_s, each.progress.step_times_s * 1000, "y", name, colour, shape="vh") | {"showlegend": True}
        )
        traces.append(_trace(at_s, each.losses, "y2", name, colour))
    hit = {cable for fault in timeline.faults for cable in fault.cables}
    for cable, traffic in sorted(timeline.traffic.items(), key=lambda item: item[0] in hit):
        colour, width = (HIT, 2.2) if cable in hit else (JOB, 0.7)
        trace = _trace(traffic.at_s[1:], traffic.rates() * 8e-6, "y3", str(cable), colour, shape="vh", width=width)
        traces.append(trace | {"showlegend": cable in hit})
    shade = {
        "type": "rect",
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "fillcolor": HIT,
        "opacity": 0.12,
        "line": {"width": 0},
    }
    shapes = [
        shade | {"x0": fault.phases_s["started"], "x1": fault.phases_s.get("reverted", timeline.progress.end_s)}
        for fault in timeline.faults
        if "started" in fault.phases_s
    ]
    end_s = max(timeline.progress.end_s, baseline.progress.end_s if baseline else 0.0, 0.1)
    layout = {
        "height": 430,
        "margin": {"l": 70, "r": 10, "t": 30, "b": 45},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "hoverlabel": {"namelength": -1},
        "shapes": shapes,
        "xaxis": {"title": {"text": "seconds from the first step"}, "anchor": "y3", "range": [0, end_s]},
        "yaxis": {
            "title": {"text": "step time (ms)"},
            "domain": [0.68, 1],
            "type": "log",
            "tickvals": _STEP_TICKS_MS,
        },
        "yaxis2": {"title": {"text": "loss"}, "domain": [0.37, 0.62], "rangemode": "tozero"},
        "yaxis3": {"title": {"text": "cable traffic (Mb/s)"}, "domain": [0, 0.31], "rangemode": "tozero"},
    }
    return {"data": traces, "layout": layout}
