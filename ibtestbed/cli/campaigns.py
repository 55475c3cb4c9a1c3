"""The commands that take a campaign or a run folder."""

import time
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
    from ibtestbed.campaign.plan import Trial
    from ibtestbed.cli.study import Study
    from ibtestbed.store.runfolder import RunFolder

CampaignArgument = Annotated[str, typer.Argument(help="A campaign file, or the name of a shipped campaign.")]
_STARTERS = {"campaign.yml": "campaigns/starter.yml", "inventory.yml": "inventory/single-switch.yml"}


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
    from ibtestbed.cli.study import read_study

    venue = Venue(where)
    study = read_study(campaign, venue)
    checked, plan = study.campaign, study.plan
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
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the timeline, the commands and the time; run nothing.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Run only the trials that the folder --out lacks.")] = False,
) -> None:
    """Run a campaign: on a cluster, on the lab that is up, or else on a throwaway twin."""
    from ibtestbed.cli.study import read_study
    from ibtestbed.store.runfolder import RunFolder

    if resume and not folder:
        raise InputError("--resume needs --out, with the folder of the run to finish.")
    record = RunFolder(folder or Path("runs", time.strftime("%Y%m%d-%H%M%S")))
    if not (is_begun := resume and record.holds_run()):
        record.check_unused()
    venue = Venue(where)
    study = read_study(campaign, venue, only or ())
    trials = record.missing(study.plan, study.files()) if is_begun else list(study.plan.trials)
    requirements.require_linux()

    from ibtestbed.cli import blast, rehearsal, results
    from ibtestbed.engine import arming

    if is_begun:
        out.print(f"{len(study.plan.trials) - len(trials)} of {len(study.plan.trials)} trials are finished already.")
    if dry_run:
        lab = venue.described()
        if lab.is_shared:
            blast.show(study.plan, lab)
        rehearsal.show(trials, arming.commands(lab, trials, study.playbooks), study.plan.topology)
        return
    if trials:
        _execute(study, trials, venue, record, is_begun, yes)
    raise typer.Exit(results.exit_code(results.show(record)))


def _execute(
    study: "Study", trials: list["Trial"], venue: Venue, record: "RunFolder", is_begun: bool, is_agreed: bool
) -> None:
    from ibtestbed.cli import blast, results
    from ibtestbed.cli.progress import Progress
    from ibtestbed.engine.run import Run, describe_run, require_ready, sole_run
    from ibtestbed.engine.workload import fetch_models
    from ibtestbed.store import influx_server

    influx_server.from_environment()  # A bad setting is refused before anything starts.
    plan, started = study.plan, False
    try:
        with sole_run(), venue.open() as lab:
            require_ready(plan, lab)
            fetch_models(lab, trials)
            if lab.is_shared:
                blast.show(plan, lab)
                if not is_agreed:
                    blast.confirm(plan)
            with venue.influxdb() as influx:
                info = describe_run(plan, lab)
                if is_begun:
                    record.note_resumption(info)
                    info = record.info()
                else:
                    record.create(info, study.resolved_text, study.files())
                started = True
                out.print(f"Running {plan.name} on the {lab.name} lab, into {record.path}")
                if influx:
                    out.print(f"InfluxDB: {influx.url}, database {influx.bucket}, run {info.id}")
                with Progress(trials) as progress:
                    Run(info, lab, record, progress).execute(trials, study.playbooks, influx)
    except BaseException:
        if started:
            results.show(record)
        raise


def faults(
    kind: Annotated[str | None, typer.Argument(help="Only this kind.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the whole reference as Markdown.")] = False,
) -> None:
    """List the fault kinds, with their parameters, mechanisms and signatures."""
    from ibtestbed.faults import reference
    from ibtestbed.faults.kinds import KINDS

    if kind and kind not in KINDS:
        raise InputError(unknown("kind", kind, KINDS))
    out.print(reference.markdown().rstrip() if markdown else reference.plain([kind] if kind else list(KINDS)))


def report(folder: Path) -> None:
    """Analyse a run folder again, and rewrite its summary.json and report.html."""
    from ibtestbed.cli import results
    from ibtestbed.store.runfolder import RunFolder

    results.show(RunFolder(folder))
