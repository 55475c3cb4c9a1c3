"""Starts, finds and ends the twin from outside its namespaces."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import psutil

from ibtestbed import paths
from ibtestbed.errors import LabError
from ibtestbed.fabric.builtin import TOPOLOGIES
from ibtestbed.fabric.topology import Topology
from ibtestbed.labs.lab import Host, Lab
from ibtestbed.labs.twin import layout, requirements
from ibtestbed.slot import Slot

# `ports`: a host may change any port's state. `wire`: the `ibtwin` command can spoil a cable.
CAPABILITIES = ("ports", "wire")


@dataclass(frozen=True)
class Status:
    subnet_managers: dict[str, str]
    cables_down: dict[str, str]
    losses: list[str]


def _slot() -> Slot:
    return Slot(paths.home() / "lab")


def find() -> Lab | None:
    """The twin that is up, if any."""
    holder = _slot().holder()
    if holder is None:
        return None
    topology = TOPOLOGIES[holder["topology"]]
    enter = ("nsenter", f"--target={holder['pid']}", "--user", "--mount", "--pid", "--preserve-credentials")
    hosts = {
        node.name: Host(
            name=node.name,
            enter=(*enter, str(layout.ENTER), node.name),
            address=layout.address(topology, node.name, 0),
            interface="ib0",
            python=str(layout.PYTHON),
            folder=str(layout.NODE_FOLDERS / node.name),
            fork_server=str(layout.RUN / "fork-server"),
            shares_cores=True,
        )
        for node in topology.adapters
    }
    caveats = (
        "This ran on the twin: OpenSM, the InfiniBand tools, PyTorch and the packets are real, the hardware is not.",
        f"Links run at 1/{layout.RATE_SCALE} of their {topology.rate_gbps:g} Gb/s, and all nodes share one machine's "
        "cores, so compare times with the baseline and not with hardware.",
        "The job uses TCP, which retries with back-off. An RDMA queue pair would retry at a fixed interval, then fail.",
    )
    plugin = Path(__file__).parent / "connection_plugins" / "ibtestbed_twin.py"
    return Lab("twin", topology, hosts, CAPABILITIES, plugin, caveats, holder["versions"])


def up(topology: Topology, sweep_on_change: bool = False) -> None:
    """Start a twin that outlives this process."""
    process = _start(topology, sweep_on_change)
    assert process.stdin
    with process.stdin:
        process.stdin.write(b"\n")


def down() -> bool:
    """End the twin's first process, which ends every process in it. False if none was up."""
    return _slot().end_holder(signal.SIGKILL)


@contextmanager
def standing_or_throwaway(topology: Topology) -> Iterator[Lab]:
    """The twin that is up, else one that ends with this block, or with this process."""
    with nullcontext() if find() else _start(topology, sweep_on_change=False):
        gone = LabError(f"The twin ended while it was in use. Its logs are in {_slot().folder}.")
        if not (lab := find()):
            raise gone
        try:
            yield lab
        except LabError:
            if not find():
                raise gone from None
            raise


def status(lab: Lab) -> Status:
    command = next(iter(lab.hosts.values())).command(["ibtwin", "status"])
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise LabError(f"The twin does not answer: {answer.stderr.strip()}. Run `ibtestbed lab down`.")
    return Status(**json.loads(answer.stdout))


def _start(topology: Topology, sweep_on_change: bool) -> "subprocess.Popen[bytes]":
    requirements.check()
    slot = _slot()
    lock = slot.take()
    if lock is None:
        raise LabError(
            f"A twin is already up in {paths.home()}. End it with `ibtestbed lab down`, "
            "or set IBTESTBED_HOME to another folder to have two."
        )
    daemon = [
        sys.executable,
        "-m",
        "ibtestbed.labs.twin.daemon",
        topology.name,
        str(requirements.preload_library()),
    ]
    daemon += [str(slot.folder), *(["--sweep-on-change"] if sweep_on_change else [])]
    log = slot.folder / "twin.log"
    with lock, log.open("wb") as errors:
        # The shell stays as the namespace's first process, to reap what the nodes leave behind.
        process = subprocess.Popen(
            [*requirements.UNSHARE, "sh", "-c", '"$@"; exit', "twin", *daemon],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd="/",
            env=os.environ | {"PATH": paths.search_path()},
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    assert process.stdout
    try:
        versions = _versions()
        if process.stdout.readline() != b"ready\n":
            reason = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            raise LabError(f"The twin did not come up: {reason}\nIts logs are in {slot.folder}.")
        slot.publish(psutil.Process(process.pid).children()[0].pid, topology=topology.name, versions=versions)
    except BaseException:
        process.communicate()
        raise
    return process


def _versions() -> dict[str, str]:
    """Of the system packages, where dpkg knows them."""
    if not (dpkg := paths.find_program("dpkg-query")):
        return {}
    argv = [dpkg, "--show", "--showformat=${Package} ${Version}\n", *requirements.PROGRAMS]
    listing = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
    return {name: version for name, _, version in (line.partition(" ") for line in listing.splitlines())}
