"""From the trials' digests to the summary of a run."""

from collections.abc import Sequence
from dataclasses import replace

from ibtestbed.analysis import costs
from ibtestbed.analysis.digest import Digest
from ibtestbed.analysis.effects import effects
from ibtestbed.analysis.expectations import check, not_judged
from ibtestbed.analysis.integrity import Result, integrity
from ibtestbed.analysis.outages import retry_lines
from ibtestbed.analysis.projection import project
from ibtestbed.analysis.search import breaking_point
from ibtestbed.analysis.summary import Summary
from ibtestbed.campaign.plan import Trial
from ibtestbed.store.records import RunInfo

_MOST_NAMED = 5


def summarise(info: RunInfo, read: Sequence[Digest], resumed: Sequence[float] = ()) -> Summary:
    plan, unrepeatable = info.plan, _unrepeatable(read)
    trials = [replace(e.summary, integrity="unknown") if e.trial.id in unrepeatable else e.summary for e in read]
    baselines = {trial.id: trial for trial, each in zip(trials, read, strict=True) if each.result and trial.valid}
    checks = [
        check(expectation, trial, baselines.get(trial.baseline_id))
        for trial in trials
        for expectation in plan.expectations.get(trial.scenario, ())
        if trial.valid and not trial.search  # A search breaks its expectations on purpose.
    ]
    recorded = {trial.id for trial in trials}
    absent = [trial for trial in plan.trials if trial.id not in recorded]
    checks += [
        not_judged(expectation, trial.scenario, trial.id, "the trial's record is lacking")
        for trial in [*absent, *(each.trial for each in read if each.gap and not each.summary.valid)]
        for expectation in plan.expectations.get(trial.scenario, ())
        if not trial.search
    ]
    return Summary(
        run=info.id,
        campaign=plan.name,
        lab=info.lab,
        trials_planned=len(plan.trials),
        trials=trials,
        expectations=checks,
        protections=costs.side_by_side(trials, plan),
        projection=project(trials, plan.cost),
        effects=effects(trials),
        savings=costs.savings(trials, plan),
        searches=[breaking_point(search, plan, trials) for search in plan.searches],
        retry_lines=retry_lines(trials),
        gaps=[*_tell_of_absent(absent, len(plan.trials)), *(each.gap for each in read if each.gap)],
        resumed=list(resumed),
    )


def _tell_of_absent(absent: Sequence[Trial], planned: int) -> list[str]:
    if not absent:
        return []
    names = ", ".join(trial.id for trial in absent[:_MOST_NAMED])
    more = f" and {len(absent) - _MOST_NAMED} more" if len(absent) > _MOST_NAMED else ""
    return [
        f"There is no record of {len(absent)} of the {planned} planned trials: {names}{more}. "
        "Either the run stopped early, or their folders were removed."
    ]


def _unrepeatable(read: Sequence[Digest]) -> set[str]:
    """The trials whose baselines differ among themselves, though only their time limits and protections do."""

    def recipe(each: Digest) -> object:
        job = replace(each.trial.job, timeout_s=0, hang_limit_s=0, ib_timeout=0, retry_count=0, protection={})
        return job, each.trial.workload_seed

    firsts: dict[object, Result] = {}
    unlike = {
        recipe(each)
        for each in read
        if each.result and integrity(each.result, firsts.setdefault(recipe(each), each.result)) != "identical"
    }
    return {each.trial.id for each in read if recipe(each) in unlike}
