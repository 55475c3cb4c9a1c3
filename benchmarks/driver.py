"""Starts the product as a user does."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table

from ibtestbed.clock import wait_until
from ibtestbed.fabric.builtin import DEFAULT, TOPOLOGIES
from ibtestbed.labs.emulation import holder
from ibtestbed.labs.twin import provider
from ibtestbed.nodes.hosts import Lab

Row = tuple[str, str, str, str, str, bool]  # A measure, its figure, the peer's, their ratio, the target, the verdict.


def chosen_parts(parts: Collection[str]) -> list[str]:
    """The parts of a benchmark that the command line names, or all of them."""
    chosen = sys.argv[1:] or list(parts)
    if not set(chosen) <= set(parts):
        sys.exit(f"Name some of these parts, or none to measure them all: {', '.join(parts)}.")
    return chosen


def measure_parts(parts: Mapping[str, Callable[[Path], list[Row]]], peer: str) -> None:
    """Measure the chosen parts in a state folder of their own, and print their table."""
    table = Table("Measure", "ibtestbed", peer, "Ratio", "Target", "Met", caption=f"{os.cpu_count()} cores")
    chosen = chosen_parts(parts)
    with tempfile.TemporaryDirectory() as work:
        os.environ["IBTESTBED_HOME"] = f"{work}/home"
        for name in chosen:
            print(f"Measuring {name}...", flush=True)
            for *cells, is_met in parts[name](Path(work)):
                table.add_row(*map(str, cells), "yes" if is_met else "NO")
    Console().print(table)


def ibtestbed(*arguments: object) -> "subprocess.Popen[bytes]":
    argv = [sys.executable, "-m", "ibtestbed", *map(str, arguments)]
    return subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def start_run(folder: Path, steps: int, **campaign: object) -> "subprocess.Popen[bytes]":
    file = folder.with_suffix(".yml")
    file.write_text(json.dumps({"name": folder.name, "workload": {"steps": steps}, **campaign}))
    return ibtestbed("run", file, "--out", folder)


@contextmanager
def sweeping_twin() -> Iterator[Lab]:
    """OpenSM ignores a switch that sends many traps, which would leave the job stalled and the cores idle."""
    provider.up(TOPOLOGIES[DEFAULT], sweep_on_change=True)
    try:
        lab = provider.find()
        assert lab
        yield lab
    finally:
        holder.down()


@contextmanager
def under_load(folder: Path) -> Iterator[Lab]:
    """A twin with a training job that has no faults."""
    with sweeping_twin() as lab:
        load = start_run(folder, 100_000)
        try:
            files = "trials/*/events.jsonl"
            assert wait_until(lambda: any(b'"step"' in file.read_bytes() for file in folder.glob(files)), 180, 0.5)
            yield lab
        finally:
            load.terminate()
            load.wait()
