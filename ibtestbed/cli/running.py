"""Takes a campaign that has been read through to its report, for the command line and the Python interface alike."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from ibtestbed.campaign.plan import Trial
from ibtestbed.cli import blast
from ibtestbed.cli.campaign_file import CampaignFile
from ibtestbed.cli.output import out
from ibtestbed.cli.venue import Venue
from ibtestbed.labs.twin import requirements
from ibtestbed.store.runfolder import RunFolder

if TYPE_CHECKING:
    from ibtestbed.analysis.summary import Summary


def run_folder(path: Path | None, resume: bool) -> RunFolder:
    """It holds a run only if that is to be resumed."""
    record = RunFolder(path or Path("runs", time.strftime("%Y%m%d-%H%M%S")))
    if not (resume and record.holds_run()):
        record.check_unused()
    return record


def _left_to_run(campaign: CampaignFile, record: RunFolder) -> list[Trial]:
    requirements.require_linux()
    if not record.holds_run():
        return list(campaign.plan.trials)
    trials, count = record.missing(campaign.plan, campaign.files()), len(record.info().plan.trials)
    out.print(f"{count - len(trials)} of {count} trials are finished already.")
    return trials


def rehearse(campaign: CampaignFile, venue: Venue, record: RunFolder) -> None:
    from ibtestbed.cli import rehearsal
    from ibtestbed.engine import arming

    trials, lab = _left_to_run(campaign, record), venue.described()
    if lab.is_shared:
        blast.show(campaign.plan, lab)
    rehearsal.show(trials, arming.commands(lab, trials, campaign.playbooks), campaign.plan)


def carry_out(
    campaign: CampaignFile, venue: Venue, record: RunFolder, is_agreed: bool, junit: Path | None = None
) -> "Summary":
    from ibtestbed.cli import results
    from ibtestbed.cli.progress import Progress
    from ibtestbed.engine import searches
    from ibtestbed.engine.provenance import describe_run
    from ibtestbed.engine.run import Run, require_ready, sole_run
    from ibtestbed.engine.workload import fetch_models
    from ibtestbed.store import influx_server

    plan, is_begun, started = campaign.plan, record.holds_run(), False
    trials = _left_to_run(campaign, record)
    if not trials and not searches.next_trials(record, campaign.planner):
        return results.show(record, junit)
    influx_server.from_environment()  # A bad setting is refused before anything starts.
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
                    record.create(info, campaign.resolved_text, campaign.files())
                started = True
                out.print(f"Running {plan.name} on the {lab.name} lab, into {record.path}")
                if influx:
                    out.print(f"InfluxDB: {influx.url}, database {influx.bucket}, run {info.id}")
                later = searches.added_trials(record, campaign.planner)
                with Progress(trials) as progress:
                    Run(info, lab, record, progress).execute(trials, later, campaign.playbooks, influx)
    except BaseException:
        if started:
            results.show(record, junit)
        raise
    return results.show(record, junit)
