"""Runs the short commands that build and change the twin."""

import subprocess
from collections.abc import Iterable

from ibtestbed.errors import LabError
from ibtestbed.labs.twin import layout


def run(*argv: str, stdin: str = "", node: str | None = None) -> str:
    """Run in the fabric's network namespace, or in a node's."""
    enter = ["nsenter", f"--net={layout.namespace(node)}"] if node else []
    done = subprocess.run([*enter, *argv], input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise LabError(f"`{' '.join(argv)}` failed in the twin: {done.stderr.strip()}")
    return done.stdout


def batch(program: str, lines: Iterable[str], node: str | None = None) -> None:
    """Hand many commands to one of iproute2's programs at once."""
    if script := "".join(f"{line}\n" for line in lines):
        run(program, "-batch", "-", stdin=script, node=node)
