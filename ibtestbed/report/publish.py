"""Analyses a run folder, and writes the two derived files into it."""

import json
from dataclasses import asdict
from pathlib import Path

from ibtestbed.analysis.measures import summarise
from ibtestbed.analysis.summary import Summary
from ibtestbed.analysis.timeline import build_timeline
from ibtestbed.report.page import render
from ibtestbed.store.runfolder import REPORT, SUMMARY, RunFolder


def publish(folder: RunFolder) -> Summary:
    info = folder.info()
    timelines = [build_timeline(record, info.plan.topology) for record in folder.trials(info)]
    summary = summarise(info, timelines)
    _replace(folder.path / SUMMARY, json.dumps(asdict(summary), indent=2, allow_nan=False) + "\n")
    _replace(folder.path / REPORT, render(info, summary, timelines))
    return summary


def _replace(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(file)
