"""Whether a run passes, as an exit code and as JUnit's XML."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from ibtestbed.analysis.summary import Summary, TrialSummary
from ibtestbed.campaign.plan import BASELINE
from ibtestbed.errors import LabError
from ibtestbed.report.advice import describe_search


def trouble(title: str, trials: list[TrialSummary]) -> str:
    """Why these trials can be judged neither way, if so."""
    if not (valid := [trial for trial in trials if trial.valid]):
        return f"The scenario {title!r} has no valid repeat."
    if trials[0].scenario == BASELINE and (dead := [trial for trial in valid if trial.outcome != "completed"]):
        why = f" Rank {dead[0].cause_rank}: {dead[0].cause_text}\n" if dead[0].cause else " "
        return f"The job did not complete even with no fault.{why}See trials/{dead[0].id}/logs in the run folder."
    return ""


def passes(summary: Summary) -> bool:
    """Raises LabError where the testbed, and not the job, is at fault."""
    for title, trials in summary.groups.items():
        if problem := trouble(title, trials):
            raise LabError(problem)
    return all(check.passed for check in summary.expectations)


def write_junit(summary: Summary, file: Path) -> None:
    """A case for each expectation at each point, and one for a point that has none."""
    suite = ElementTree.Element("testsuite", name=_legal(summary.campaign))
    counts = {"tests": 0, "failures": 0, "errors": 0}
    for title, name, seconds, tag, text in _cases(summary):
        names = {"classname": _legal(f"{summary.campaign}.{title}"), "name": name, "time": f"{seconds:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", names)
        counts["tests"] += 1
        if tag in ("failure", "error"):
            counts[f"{tag}s"] += 1
            ElementTree.SubElement(case, tag, message=_legal(text.splitlines()[0])).text = _legal(text)
        elif text:
            ElementTree.SubElement(case, "system-out").text = _legal(text)
    root = ElementTree.Element("testsuites")
    root.append(suite)
    for each in (root, suite):
        each.attrib |= {key: str(count) for key, count in counts.items()}
    ElementTree.indent(root)
    file.parent.mkdir(parents=True, exist_ok=True)
    ElementTree.ElementTree(root).write(file, "utf-8", xml_declaration=True)


def _cases(summary: Summary) -> Iterator[tuple[str, str, float, str, str]]:
    searches = {each.title: describe_search(each) for each in summary.searches}
    if missing := summary.trials_planned - len(summary.trials):
        yield "run", "finished", 0, "error", f"The run stopped early: {missing} trials were never started."
    for title, trials in summary.groups.items():
        seconds, failures = sum(trial.duration_s for trial in trials), dict[str, list[str]]()
        for check in (check for trial in trials for check in summary.checks_of[trial.id]):
            failures.setdefault(check.measure, []).extend([] if check.passed else [f"{check.trial}: {check.text}"])
        if (problem := trouble(title, trials)) or not failures:
            yield title, "ran", seconds, "error" * bool(problem), problem or searches.get(title, "")
        for measure, own in failures.items():
            yield title, measure, seconds / len(failures), "failure" * bool(own), "\n".join(own)


def _legal(text: str) -> str:
    """XML cannot hold most control characters, even escaped."""
    return "".join(letter for letter in text if letter.isprintable() or letter == "\n")
