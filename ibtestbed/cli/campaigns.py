"""The commands that take a campaign or a run folder."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ibtestbed import paths
from ibtestbed.cli.output import out
from ibtestbed.cli.venue import Venue
from ibtestbed.cli.where import Where, with_lab_options
from ibtestbed.errors import InputError, unknown
from ibtestbed.labs.twin import requirements

if TYPE_CHECKING:
    from ibtestbed.campaign.model import Campaign
    from ibtestbed.campaign.plan import Plan

CampaignArgument = Annotated[str, typer.Argument(help="A campaign file, or the name of a shipped campaign.")]
_STARTERS = {"campaign.yml": "campaigns/starter.yml", "inventory.yml": "inventory/single-switch.yml"}


def _load(name: str, venue: Venue, only: Sequence[str] = ()) -> tuple["Campaign", "Plan"]:
    from ibtestbed.campaign.document import MAX_BYTES
    from ibtestbed.campaign.load import load

    shipped = {file.stem: file for file in sorted((paths.DATA / "campaigns").glob("*.yml"))}
    file = shipped[name] if name in shipped and not Path(name).is_file() else Path(name)
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_BYTES + 1)
    except OSError as error:
        hint = f" As a shipped name: {unknown('campaign', name, shipped)}" if name == file.stem else ""
        raise InputError(f"Cannot read {name}: {error.strerror}.{hint}") from None
    return load(content, name, venue.scope, only)


def init(folder: Path) -> None:
    """Write a commented campaign and inventory to start from."""
    if taken := [str(folder / name) for name in _STARTERS if (folder / name).exists()]:
        raise InputError(f"{taken[0]} exists, and is not overwritten. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, source in _STARTERS.items():
            (folder / name).write_bytes((paths.DATA / source).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from None
    out.print(f"Wrote {' and '.join(str(folder / name) for name in _STARTERS)}.")
    out.print(f"Next: ibtestbed run {folder / 'campaign.yml'}")


@with_lab_options
def validate(where: Where, campaign: CampaignArgument) -> None:
    """Check a campaign, and touch nothing. On a cluster, show its blast radius."""
    from ibtestbed.cli import blast

    venue = Venue(where)
    checked, plan = _load(campaign, venue)
    if venue.is_shared:
        blast.show(plan, venue.lab)
    baselines = sum(trial.is_baseline for trial in plan.trials)
    out.print(
        f"{plan.name} is valid. Scenarios: {len(checked.scenarios)}. Repeats: {checked.repeats}. "
        f"Trials: {len(plan.trials)} (baselines: {baselines})."
    )


@with_lab_options
def run(
    where: Where,
    campaign: CampaignArgument,
    folder: Annotated[Path | None, typer.Option("--out", help="The run folder. [default: runs/DATE-TIME]")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run this scenario and its baseline. Repeatable.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="On a cluster, do not ask before injecting.")] = False,
) -> None:
    """Run a campaign: on a cluster, on the lab that is up, or else on a throwaway twin."""
    from ibtestbed.campaign.load import resolved_text
    from ibtestbed.store.runfolder import RunFolder

    record = RunFolder(folder or Path("runs", time.strftime("%Y%m%d-%H%M%S")))
    record.check_unused()
    venue = Venue(where)
    checked, plan = _load(campaign, venue, only or ())
    requirements.require_linux()

    from ibtestbed.cli import blast, results
    from ibtestbed.cli.progress import Progress
    from ibtestbed.engine.run import Run, describe_run, require_ready, sole_run
    from ibtestbed.store import influx_server

    influx_server.from_environment()  # A bad setting is refused before anything starts.
    started = False
    try:
        with sole_run(), venue.open(plan.topology) as lab:
            require_ready(plan, lab)
            if lab.is_shared:
                blast.show(plan, lab)
                if not yes:
                    blast.confirm(plan)
            with venue.influxdb() as influx:
                info = describe_run(plan, lab)
                record.create(info, resolved_text(checked))
                started = True
                out.print(f"Running {plan.name} on the {lab.name} lab, into {record.path}")
                if influx:
                    out.print(f"InfluxDB: {influx.url}, database {influx.bucket}, run {info.id}")
                with Progress(plan) as progress:
                    Run(info, lab, record, progress).execute(influx)
    except BaseException:
        if started:
            results.show(record)
        raise
    raise typer.Exit(results.exit_code(results.show(record)))


def report(folder: Path) -> None:
    """Analyse a run folder again, and rewrite its summary.json and report.html."""
    from ibtestbed.cli import results
    from ibtestbed.store.runfolder import RunFolder

    results.show(RunFolder(folder))
