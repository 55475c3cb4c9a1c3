"""Draws a plot for plotly.js."""

import html
from typing import Any

from ibtestbed.report.charts import LAYOUT
from ibtestbed.report.plots import Axis, Plot, Series

_GAP = 0.085  # Between panels, of the whole width.


def figure(plot: Plot) -> dict[str, Any]:
    count = len(plot.panels)
    layout: dict[str, Any] = LAYOUT | {"height": 240 if count > 1 else 340}
    data = []
    for number, panel in enumerate(plot.panels, 1):
        width = (1 + _GAP) / count
        place = {"domain": [(number - 1) * width, min(1, number * width - _GAP)], "anchor": f"y{number}"}
        layout[f"xaxis{number}"] = _axis(panel.x) | place
        layout[f"yaxis{number}"] = _axis(panel.y) | {"anchor": f"x{number}"}
        axes = {"xaxis": f"x{number}", "yaxis": f"y{number}"}
        data += [_trace(each) | axes | {"showlegend": number == count and bool(each.name)} for each in panel.series]
    return {"data": data, "layout": layout}


def _axis(axis: Axis) -> dict[str, Any]:
    ticks = {"tickvals": list(axis.ticks), "ticktext": list(map(html.escape, axis.ticks.values()))}
    title = {"text": html.escape(axis.label), "standoff": 4}  # plotly.js reads tags in its labels.
    scale = {"type": "log", "minorloglabels": "complete"} if axis.is_log else {"type": "linear"}
    return {"title": title, **scale, **(ticks if axis.ticks else {})}


def _trace(series: Series) -> dict[str, Any]:
    marks, symbol = series.marks, "x" if series.style == "crosses" else "circle"
    above = [0 if mark.high is None else mark.high - mark.y for mark in marks]
    below = [0 if mark.low is None else mark.y - mark.low for mark in marks]
    return {
        "name": html.escape(series.name),
        "x": [mark.x for mark in marks],
        "y": [mark.y for mark in marks],
        "customdata": [mark.trial for mark in marks],
        "mode": {"line": "lines+markers", "dashes": "lines"}.get(series.style, "markers"),
        "line": {"color": series.colour, "width": 1.5, "dash": "dash" if series.style == "dashes" else "solid"},
        "marker": {
            "color": series.colour,
            "size": 7,
            "symbol": ["triangle-up" if m.is_least else symbol for m in marks],
        },
        "error_y": {"array": above, "arrayminus": below, "thickness": 1, "width": 3, "visible": any(above + below)},
    }
