"""The process that holds an emulated lab's namespaces. When it ends, every process in them does."""

import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ibtestbed import paths
from ibtestbed.errors import LabError
from ibtestbed.nodes.shell import environment
from ibtestbed.slot import Slot

UNSHARE = shlex.split("unshare --user --map-root-user --net --mount --pid --fork --kill-child --mount-proc")


def slot() -> Slot:
    return Slot(paths.home() / "lab")


def standing(kind: str) -> dict[str, Any] | None:
    """What the lab that is up has published, if it is of this kind."""
    facts = slot().holder()
    return facts if facts and facts["kind"] == kind else None


def start(
    kind: str,
    arguments: Sequence[str],
    facts: Callable[[], Mapping[str, object]],
    prepare: Callable[[Path], None] = lambda _: None,
) -> "subprocess.Popen[bytes]":
    """Run the daemon of a kind of lab until it is ready. It ends when its stdin closes, unless it is let go first."""
    place = slot()
    lock = place.take()
    if lock is None:
        raise LabError(
            f"A lab is already up in {paths.home()}. End it with `ibtestbed lab down`, "
            "or set IBTESTBED_HOME to another folder to have two."
        )
    daemon = [sys.executable, "-m", f"ibtestbed.labs.{kind}.daemon", *arguments]
    log = place.folder / f"{kind}.log"
    with lock, log.open("wb") as errors:
        prepare(place.folder)
        # The shell stays as the namespace's first process, to reap what the nodes leave behind.
        process = subprocess.Popen(
            [*UNSHARE, "sh", "-c", '"$@"; exit', kind, *daemon],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd="/",
            env=environment() | {"PATH": paths.search_path()},
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    assert process.stdout
    try:
        published = facts()
        if process.stdout.readline() != b"ready\n":
            reason = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            raise LabError(f"The {kind} lab did not come up: {reason}\nIts logs are in {place.folder}.")
        place.publish(psutil.Process(process.pid).children()[0].pid, kind=kind, **published)
    except BaseException:
        process.communicate()
        raise
    return process


def let_go(process: "subprocess.Popen[bytes]") -> None:
    """Let a daemon outlive the process that started it."""
    assert process.stdin
    with process.stdin:
        process.stdin.write(b"\n")


def down() -> bool:
    """End the lab that is up. Returns False if there was none."""
    return slot().end_holder(signal.SIGKILL)
