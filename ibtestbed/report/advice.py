"""What to do about what was found. Each piece follows from trials of this run, and names them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ibtestbed.analysis.outages import with_outages
from ibtestbed.analysis.statistics import LEAST_REPEATS
from ibtestbed.analysis.summary import BreakingPoint, Summary, TrialSummary
from ibtestbed.fabric import retries
from ibtestbed.units import show_seconds


@dataclass(frozen=True)
class Advice:
    text: str
    titles: list[str]  # Of the scenarios and points that it rests on.


def advise(summary: Summary) -> list[Advice]:
    faulted = [trial for trial in summary.trials if trial.valid and trial.faults and not trial.search]
    return [*on_retries(summary), *_on_deaths(faulted), *_on_silence(summary, faulted), *_on_savings(summary)]


def _titles(trials: Sequence[TrialSummary]) -> list[str]:
    return list(dict.fromkeys(trial.title for trial in trials))


def on_retries(summary: Summary) -> Iterator[Advice]:
    """Which setting would have survived the longest outage that killed the job."""
    trials, fatal = with_outages(summary.trials), dict[tuple[int, int], list[TrialSummary]]()
    for trial in (trial for trial in trials if trial.cause and not trial.search):
        fatal.setdefault((trial.transport["ib_timeout"], trial.transport["retry_count"]), []).append(trial)
    for (timeout, count), own in fatal.items():
        outage_s = max(trial.outage_s or 0.0 for trial in own)
        budget_s, wanted_count = retries.budget_s(timeout, count), count or retries.MOST_RETRIES - 1
        text = (
            f"An outage of {outage_s:g} s killed the job with ib_timeout {timeout} and retry_count {count}, "
            f"a budget of {show_seconds(budget_s)}."
        )
        if budget_s > outage_s:
            text += " The budget was longer, so the link took the rest to carry traffic again."
        if least := retries.least_timeout(max(outage_s, budget_s), wanted_count):
            wanted = f"{wanted_count}, a budget of {show_seconds(retries.budget_s(least, wanted_count))}"
            text += f" By the formula it would have survived with ib_timeout {least} and retry_count {wanted}."
            wait_s = outage_s + retries.interval_s(least)
            if any(trial.transport["timeout_s"] <= wait_s for trial in own):
                text += f" The job's own timeout must be over {show_seconds(wait_s)} too."
        presets = (name for name, own in retries.PRESETS.items() if retries.budget_s(own, 7) > max(outage_s, budget_s))
        text += f" Of NCCL's defaults, {' and '.join(presets) or 'none'} would do."
        seen = (line for line in summary.retry_lines if (line.longest_survived_s or 0) >= outage_s)
        if line := next(seen, None):
            text += f" In this run, ib_timeout {line.ib_timeout} with retry_count {line.retry_count} did survive it."
        yield Advice(text, _titles(own))


def _on_deaths(trials: Sequence[TrialSummary]) -> Iterator[Advice]:
    dead = [trial for trial in trials if not trial.finished]
    if own := [trial for trial in dead if trial.cause == "retries_exceeded" and not trial.outage_s]:
        text = "Queue pairs ran out of retries with no cable of the job's cut. Lost packets spend the budget too, so "
        yield Advice(text + "replace a cable that loses this much, or fail over from it.", _titles(own))
    if own := [trial for trial in dead if trial.cause == "collective_timeout"]:
        timeout_s = max(trial.transport["timeout_s"] for trial in own)
        text = f"The job gave up after its own timeout of {timeout_s:g} s. To wait such a fault out, raise that."
        yield Advice(text, _titles(own))
    if own := [
        trial for trial in dead if trial.cause in ("killed", "peer_lost") and "checkpoint" not in trial.protection
    ]:
        text = "The job lost a rank, which no timeout helps with. It needs checkpoints and a restart, or replicas."
        yield Advice(text, _titles(own))
    if own := [trial for trial in dead if trial.outcome == "hung"]:
        yield Advice(
            "The job hung, and would have held its nodes until someone noticed. Watch its steps.", _titles(own)
        )


def _on_silence(summary: Summary, trials: Sequence[TrialSummary]) -> Iterator[Advice]:
    if own := [trial for trial in trials if trial.finished and trial.integrity == "diverged"]:
        text = "The job finished with a wrong result, and raised no error. Only a check of its output would tell."
        yield Advice(text, _titles(own))

    def is_unseen(title: str) -> bool:
        faults = [fault for trial in summary.by_title[title] if trial.valid for fault in trial.faults]
        if all(fault.kind == "silent_corruption" for fault in faults):  # The time is what flipping the bits took.
            return False
        return not any(fault.detected_s.keys() - {"job"} for fault in faults)

    slowed = (each.title for each in summary.effects if each.verdict == "worse" and each.measure != "accuracy")
    if titles := list(filter(is_unseen, dict.fromkeys(slowed))):
        yield Advice("These cost time, and nothing in the fabric showed them. Alarm on the job's own timings.", titles)


def _on_savings(summary: Summary) -> Iterator[Advice]:
    for each in summary.savings:
        if each.estimate and each.low is not None and each.high is not None and each.low > 0:
            interval = f"{show_seconds(each.low)} to {show_seconds(each.high)}"
            text = f"Use {each.protection} against this fault: it saved {show_seconds(each.estimate)} ({interval})."
            yield Advice(text, [each.title, each.unprotected_title])


def on_repeats(summary: Summary) -> str:
    """Empty where every point had enough."""
    few = [title for title, own in summary.effects_of.items() if all(e.verdict == "too_few" for e in own.values())]
    if not few:
        return ""
    who = "Every scenario has" if len(few) == len(summary.effects_of) else f"{len(few)} of the rows have"
    return f"{who} fewer than {LEAST_REPEATS} valid repeats: too few for an interval, so no effect is claimed there."


def describe_search(search: BreakingPoint) -> str:
    low, high = search.typed
    below, above = ("holds", "breaks") if search.holds_below else ("breaks", "holds")
    text = {
        "found": f"the expectation {below} with {search.key} at {low}, and {above} at {high}",
        "holds_throughout": f"the expectation held at every {search.key} tried, from {low} to {high}, so the break "
        "is outside the range",
        "broken_throughout": f"the expectation broke at every {search.key} tried, from {low} to {high}, so the break "
        "is outside the range",
        "not_monotonic": f"the response is not monotonic: the verdict changes more than once as {search.key} goes "
        f"from {low} to {high}",
        "unknown": "an end of the range has no clear verdict, so nothing is known",
    }[search.status]
    doubt = "" if search.confirmed or search.status == "unknown" else " Noise could explain that: give it more trials."
    return f"In {len(search.probes)} valid trials, {text}.{doubt}"
