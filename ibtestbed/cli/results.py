"""Prints a run's results, and says how the command should exit."""

from rich import box
from rich.table import Table

from ibtestbed.analysis.summary import Summary
from ibtestbed.campaign.plan import BASELINE
from ibtestbed.cli.output import out, warn
from ibtestbed.errors import LabError
from ibtestbed.report import findings, table
from ibtestbed.report.publish import publish
from ibtestbed.store.runfolder import REPORT, RunFolder

# Few and short enough for 80 columns.
_COLUMNS = {
    "Accuracy": "Accur.",
    "Throughput": "Thr.put",
    "Availability": "Avail.",
    "Stall": "Stall",
    "Recovery": "Recov.",
}


def show(folder: RunFolder) -> Summary:
    summary = publish(folder)
    grid = Table(box=box.SIMPLE_HEAD, padding=0)
    for heading in ("Scenario", "Outcome", "Integrity"):
        grid.add_column(heading, overflow="fold")
    for heading in _COLUMNS.values():
        grid.add_column(heading, justify="right", overflow="fold")
    for row in table.rows(summary):
        grid.add_row(row.scenario, row.outcome, row.integrity, *(row.cells[column].value for column in _COLUMNS))
    out.print(grid, soft_wrap=False)
    for warning in findings.warnings(summary, summary.trials):
        warn(warning)
    if checks := summary.expectations:
        out.print(f"{sum(check.passed for check in checks)} of {len(checks)} expectations held.")
    out.print(f"Report: {(folder.path / REPORT).absolute()}")
    return summary


def exit_code(summary: Summary) -> int:
    for title, trials in summary.by_title().items():
        valid = [trial for trial in trials if trial.valid]
        if not valid:
            raise LabError(f"The scenario {title!r} has no valid repeat.")
        if trials[0].scenario == BASELINE and (dead := [trial for trial in valid if trial.outcome != "completed"]):
            why = f" Rank {dead[0].cause_rank}: {dead[0].cause_text}\n" if dead[0].cause else " "
            raise LabError(
                f"The job did not complete even with no fault.{why}See trials/{dead[0].id}/logs in the run folder."
            )
    return 0 if all(check.passed for check in summary.expectations) else 1
