"""The command that names what is wrong with a fabric."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ibtestbed.cli.output import out, printable, warn
from ibtestbed.cli.saved import NameMap, read_capture
from ibtestbed.cli.venue import Venue
from ibtestbed.cli.watching import CollectorOption, Local, looking, seconds
from ibtestbed.cli.where import Where, with_lab_options
from ibtestbed.diagnosis import saved
from ibtestbed.diagnosis.doctor import Doctor
from ibtestbed.diagnosis.findings import Finding, causes
from ibtestbed.errors import InputError

_INTERVAL_S, _PORTS_A_SECOND, _LEAST_SWEEPS = 0.25, 4000, 4


@with_lab_options
def doctor(
    where: Where,
    sources: Annotated[
        list[Path] | None, typer.Option("--from", help="Saved output of the tools, the oldest first. Repeatable.")
    ] = None,
    duration: Annotated[str, typer.Option("--for", help="How long to watch a live fabric.")] = "3s",
    local: Local = False,
    collector: CollectorOption = None,
    name_map: NameMap = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Name what is wrong with a fabric, where, on what evidence, and what to do. It changes nothing."""
    past: list[Finding] = []
    if sources:
        if local or collector or where.inventory or where.lab:
            raise InputError("--from reads saved output, so it takes no lab and no collector.")
        capture = read_capture(sources, name_map)
        if flaw := capture.flaw():
            warn(f"The text is cut short: {flaw}. Only what it has is judged.")
        findings, looked_at = saved.judge(capture.snapshot()), capture.contents
    else:
        from ibtestbed.engine.monitor import sweeps

        duration_s = seconds("--for", duration, 1)
        with looking(where, Venue(where), local, collector, name_map) as (lookout, method):
            watch, cases = Doctor(lookout.topology), []
            interval_s = max(_INTERVAL_S, len(lookout.topology.cable_at) / _PORTS_A_SECOND)
            for sweep in sweeps(lookout, interval_s, duration_s, warn, _LEAST_SWEEPS):
                cases += watch.see(sweep)[0]
        findings = [case.finding for case in cases if not case.is_replaced]
        totals = saved.totals(watch.topology, {port: reading.counters for port, reading in sweep.ports.items()})
        others = [each for each in causes(totals) if all(each.ports.isdisjoint(found.ports) for found in findings)]
        # A bad cable goes on counting errors, but a flap may come only once in minutes.
        findings += [each for each in others if each.kind == "link_flap"]
        past = [each for each in others if each.kind != "link_flap"]
        looked_at = f"{len(sweep.ports):,} ports, by {method}"
    if as_json:
        out.print(json.dumps({"findings": _as_data(findings), "past": _as_data(past), "read": looked_at}, indent=2))
    else:
        for finding in findings:
            out.print(f"{printable(finding.text)}.\n  {finding.advice}")
        for finding in past:
            out.print(f"Not rising now: {printable(finding.text)}.")
        out.print(f"Findings: {len(findings) or 'none'}. Read: {looked_at}.")
    raise typer.Exit(1 if findings else 0)


def _as_data(findings: Sequence[Finding]) -> list[dict[str, object]]:
    return [{name: getattr(each, name) for name in ("kind", "where", "evidence", "advice")} for each in findings]
