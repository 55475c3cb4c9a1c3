"""Writes a run's tables and figures for a spreadsheet, a paper or a thesis."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from ibtestbed.analysis.effects import MEASURES
from ibtestbed.analysis.summary import Summary
from ibtestbed.report import figures, frames, plots, vulnerability
from ibtestbed.report.methods import methods
from ibtestbed.store.records import RunInfo

_MOST_PLOTS, _MOST_ROWS = 60, 200  # Of figures; of a heat map. The tables have everything.
# At the start of a row, `[` and `*` would be read as options of the last one's end.
_TEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {letter: f"{{{letter}}}" for letter in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
    | {"\N{MULTIPLICATION SIGN}": r"$\times$", "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$"}
)


def export(info: RunInfo, summary: Summary, folder: Path) -> list[str]:
    """Returns a note on each thing that it left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for table in (frames.trials, frames.faults, frames.effects, frames.searches):
        write_csv(table(summary), folder / f"{table.__name__}.csv")
    paragraphs = (f"\\paragraph{{{head}}} {text.translate(_TEX)}\n" for head, text in methods(info, summary).items())
    (folder / "methods.tex").write_text("\n".join(paragraphs), encoding="utf-8")
    maps = vulnerability.heat_maps(summary)
    (folder / "effects.tex").write_text("\n".join(_effect_tables(maps)), encoding="utf-8")
    (folder / "ranking.tex").write_text("\n".join(_ranking_tables(summary)), encoding="utf-8")

    notes = [
        f"The heat map of {name} has only its first {_MOST_ROWS} rows." for name in maps if len(maps[name]) > _MOST_ROWS
    ]
    if maps:
        figures.draw_heat_maps(
            {name: dict([*rows.items()][:_MOST_ROWS]) for name, rows in maps.items()}, folder / "heat-map"
        )
    retries = plots.of_retries(summary)
    drawn = [*filter(None, [retries]), *map(plots.of_search, summary.searches), *plots.dose_responses(summary)]
    for number, plot in enumerate(drawn[:_MOST_PLOTS], 1):
        slug = re.sub(r"[^a-z0-9]+", "-", plot.title.lower())[:60].strip("-")
        figures.draw_plot(plot, folder / f"{number:02d}-{slug}")
    return notes + [f"Only the first {_MOST_PLOTS} of {len(drawn)} plots are drawn."] * (len(drawn) > _MOST_PLOTS)


def write_csv(frame: pd.DataFrame, file: Path) -> None:
    """Text that a spreadsheet would run is marked as text, by an apostrophe. Excel needs the byte order mark."""

    def as_text(value: object) -> object:
        return (
            f"'{value}"
            if isinstance(value, str) and re.match(r"[\t\r]|\s*[-=+@\uff0b\uff0d\uff1d\uff20]", value)
            else value
        )

    frame.map(as_text).to_csv(file, index=False, quoting=csv.QUOTE_NONNUMERIC, encoding="utf-8-sig")


def _tabular(caption: str, columns: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are LaTeX already."""
    body = [" & ".join(row) + r" \\" for row in (headings, *rows)]
    head = [rf"\begin{{longtable}}{{{columns}}}", rf"\caption{{{caption.translate(_TEX)}}} \\", r"\toprule", body[0]]
    return "\n".join([*head, r"\midrule", r"\endhead", *body[1:], r"\bottomrule", r"\end{longtable}", ""])


def _effect_tables(maps: dict[str, dict[str, list[vulnerability.Cell]]]) -> Iterator[str]:
    for workload, own in maps.items():
        rows = [
            [*(text.translate(_TEX) for text in (title, measure.name)), _stressed(cell)]
            + [text.translate(_TEX) for text in (cell.interval, cell.repeats)]
            for title, cells in own.items()
            for measure, cell in zip(MEASURES.values(), cells, strict=True)
        ]
        caption = f"Effects on {workload}, against the paired baselines. Those in bold hold after correction."
        yield _tabular(caption, "llrrl", ["Scenario", "Measure", "Effect", r"95\% interval", "Repeats"], rows)


def _stressed(cell: vulnerability.Cell) -> str:
    text = cell.text.translate(_TEX)
    return rf"\textbf{{{text}}}" if cell.verdict in ("worse", "better", "lost") else text


def _ranking_tables(summary: Summary) -> Iterator[str]:
    for workload, ranking in vulnerability.rankings(summary).items():
        rows = [
            [each.title, each.measure, each.cell.text, each.cell.interval, f"{each.finished}/{each.trials}"]
            for each in ranking
        ]
        headings = ["Scenario", "Worst measure", "Effect", r"95\% interval", "Finished"]
        escaped = [[text.translate(_TEX) for text in row] for row in rows]
        yield _tabular(f"What hurt {workload}, the worst first.", "llrrr", headings, escaped)
