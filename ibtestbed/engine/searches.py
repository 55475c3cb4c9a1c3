"""Chooses a search's trials one by one, each from the results of those before it."""

from collections.abc import Iterator

from ibtestbed.analysis import search
from ibtestbed.campaign.plan import Trial
from ibtestbed.campaign.planner import Planner
from ibtestbed.report.reading import digests
from ibtestbed.store.runfolder import RunFolder


def next_trials(folder: RunFolder, planner: Planner) -> list[Trial]:
    """A trial, and before it any new baseline that it needs. None once every search is over."""
    plan = folder.info().plan
    for each in plan.searches:
        own = [trial for trial in plan.trials if trial.search == each.title]
        if len(own) < each.budget:
            needed = {trial.baseline_id for trial in own} | {trial.id for trial in own}
            read = digests(folder, [trial for trial in plan.trials if trial.id in needed], plan.topology)
            rung = search.ladder(each, search.probes(each, plan, [one.summary for one in read])).next_rung()
            if rung is not None:
                return planner.probe(each, rung, plan.trials)
    return []


def added_trials(folder: RunFolder, planner: Planner) -> Iterator[Trial]:
    """Each must have been run before the next is asked for."""
    while trials := next_trials(folder, planner):
        for trial in trials:
            folder.add_trial(trial)
            yield trial
