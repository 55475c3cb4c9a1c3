"""Analyses a run folder, and writes the two derived files into it."""

import json
from dataclasses import asdict
from pathlib import Path

from ibtestbed.analysis.conclusions import summarise
from ibtestbed.analysis.summary import Summary
from ibtestbed.errors import LabError
from ibtestbed.report.page import render, trial_drawer
from ibtestbed.report.reading import digests, resumed
from ibtestbed.store.runfolder import REPORT, SUMMARY, RunFolder


def publish(folder: RunFolder) -> Summary:
    info = folder.info()
    read = digests(folder, info.plan.trials, info.plan.topology, trial_drawer(info.plan))
    summary = summarise(info, read, resumed(folder))
    _replace(folder.path / SUMMARY, json.dumps(asdict(summary), indent=2, allow_nan=False) + "\n")
    _replace(folder.path / REPORT, render(info, summary, read))
    return summary


def _replace(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        raise LabError(f"Cannot write {file}: {error.strerror}.") from None
