"""Draws plots and heat maps as vector figures."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from warnings import catch_warnings, filterwarnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from ibtestbed.analysis.effects import MEASURES
from ibtestbed.report.plots import GREY, RED, Panel, Plot
from ibtestbed.report.vulnerability import Cell

FORMATS = ("svg", "pdf")


@contextmanager
def _drawing(stem: Path, width: float, height: float) -> Iterator[Figure]:
    """Names are not read as TeX, and the same data give the same files."""
    style = {"text.parse_math": False, "font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "0", "pdf.fonttype": 42}
    with matplotlib.rc_context(style), catch_warnings():  # type: ignore[arg-type]
        filterwarnings("ignore", "Glyph|constrained_layout")
        yield (figure := Figure((width, height), layout="constrained"))
        for kind, date in zip(FORMATS, ("Date", "CreationDate"), strict=True):
            figure.savefig(f"{stem}.{kind}", metadata={date: None})


def draw_plot(plot: Plot, stem: Path) -> None:
    count = len(plot.panels)
    with _drawing(stem, max(5, 2.1 * count), 2.3 if count > 1 else 3.4) as figure:
        figure.suptitle(plot.title)
        for number, panel in enumerate(plot.panels, 1):
            _draw_panel(axes := figure.add_subplot(1, count, number), panel)
            if number == count and axes.get_legend_handles_labels()[1]:
                axes.legend(frameon=False)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    for series in panel.series:
        line = {"line": "-", "dashes": "--"}.get(series.style, "none")
        xs, ys = [mark.x for mark in series.marks], [mark.y for mark in series.marks]
        marker = {"dashes": "", "crosses": "x"}.get(series.style, "o")
        axes.plot(xs, ys, linestyle=line, marker=marker, markersize=3.5, color=series.colour, label=series.name)
        for mark in series.marks:
            axes.vlines(
                mark.x,
                mark.y if mark.low is None else mark.low,
                mark.y if mark.high is None else mark.high,
                series.colour,
                linewidth=0.8,
            )
            if mark.is_least:
                axes.plot(mark.x, mark.y, marker="^", markersize=7, color=series.colour)
    axes.set(xscale="log" if panel.x.is_log else "linear", yscale="log" if panel.y.is_log else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    for drawn, axis in [(axes.xaxis, panel.x), (axes.yaxis, panel.y)]:
        drawn.set_label_text(axis.label)
        drawn.set_minor_locator(NullLocator())
        if axis.ticks:
            drawn.set_ticks(list(axis.ticks), list(axis.ticks.values()))
        elif axis.is_log:
            drawn.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=8))
            drawn.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def draw_heat_maps(maps: Mapping[str, Mapping[str, Sequence[Cell]]], stem: Path) -> None:
    """Side by side."""
    most = max(map(len, maps.values()))
    with _drawing(stem, 6.2 * len(maps), 0.8 + 0.19 * most) as figure:
        figure.supxlabel("Change from the paired baseline. Red: shown to be worse. Grey: no effect is shown.", size=8)
        for number, (workload, rows) in enumerate(maps.items(), 1):
            axes = figure.add_subplot(1, len(maps), number, xlim=(-0.5, len(MEASURES) - 0.5), ylim=(most - 0.5, -0.5))
            axes.set_title(workload, weight="bold")
            axes.set_xticks(range(len(MEASURES)), [each.name for each in MEASURES.values()])
            axes.set_yticks(range(len(rows)), list(rows))
            axes.tick_params(length=0, labeltop=True, labelbottom=False)
            axes.spines[:].set_visible(False)
            for y, cells in enumerate(rows.values()):
                for x, cell in enumerate(cells):
                    if cell.shade:
                        axes.add_patch(Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, facecolor=RED, alpha=cell.opacity))
                    colour = "white" if cell.is_dark else "black" if cell.shade or cell.verdict == "better" else GREY
                    axes.text(x, y, cell.text, ha="center", va="center", color=colour)
