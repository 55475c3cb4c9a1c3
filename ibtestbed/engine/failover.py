"""The hosts' failover through a run: it is sound before each trial, and its moves are recorded after."""

import json
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ibtestbed.campaign.plan import Job
from ibtestbed.engine.ansible import Ansible, imported
from ibtestbed.engine.nodes import Fleet, Node
from ibtestbed.errors import LabError
from ibtestbed.labs.lab import Lab
from ibtestbed.labs.shell import hang_up
from ibtestbed.paths import find_program
from ibtestbed.slot import wait_until
from ibtestbed.store.records import PathChanged

INTERFACE = "ibjob0"
_START_LIMIT_S = 20.0

Status = dict[str, Any]


def install(ansible: Ansible, lab: Lab) -> None:
    """A lab that lends failover gets the role that `provision` applies, but for its service."""
    if lab.lends_failover:
        if not find_program("bird"):
            raise LabError("Failover on the twin needs the system package bird2. Run `ibtestbed setup`.")
        ansible.play([imported("failover.yml")], {})


class Failover:
    def __init__(self, lab: Lab, log: Path) -> None:
        self._lab = lab
        self._log = log
        self._paths: dict[tuple[str, str], int] = {}  # As many as each pair first had.

    @contextmanager
    def running(self, job: Job, fleet: Fleet) -> Iterator[None]:
        """Where it is lent, it runs only for the trials that it protects, so that the others do not pay for it."""
        with ExitStack() as stack:
            if job.has_routed_failover:
                if self._lab.lends_failover:
                    stack.enter_context(self._lent(job.protection["failover"]))
                self._await_paths(job.nodes, fleet)
            yield

    def record_moves(self, job: Job, fleet: Fleet, since: float, record: Callable[[PathChanged], None]) -> None:
        ports = {outlet.address: port for port, outlet in self._lab.scope.outlets.items()}
        for name in [name for name in job.nodes if name in fleet.nodes and job.has_routed_failover]:
            if not (status := self._status(node := fleet.nodes[name])):
                raise LabError(f"failover ended on {name}")
            for move in status["moves"]:
                if (t := move["at"] - node.clock.offset_s) >= since and move["peer"] in job.nodes:
                    ends = [ports[address] for address in move["path"] or () if address in ports]
                    known = (ends[0], ends[1]) if len(ends) == 2 else None
                    record(PathChanged.model_validate(move | {"t": t, "node": name, "ports": known}))

    @contextmanager
    def _lent(self, settings: Mapping[str, float]) -> Iterator[None]:
        options = [f"hold_down_s={settings['hold_down']}"] if "hold_down" in settings else []
        options += [f"interval_ms={settings['interval'] * 1000}"] if "interval" in settings else []
        with self._log.open("ab") as log:
            processes = [
                self._lab.hosts[name].shell.open([*own.failover, "run", "--tethered", *options], log)
                for name, own in self._lab.scope.equipment.items()
                if own.failover
            ]
        try:
            yield
        finally:
            for process in processes:
                assert process.stdin
                process.stdin.close()
            for process in processes:
                with process, suppress(subprocess.TimeoutExpired):
                    try:
                        process.wait(10)
                    finally:
                        hang_up(process)

    def _await_paths(self, nodes: Sequence[str], fleet: Fleet) -> None:
        """Those that the last trial broke are held down for a while."""
        for name in nodes:
            lacking = ["it did not start"]

            def is_sound(name: str = name, lacking: list[str] = lacking) -> bool:
                if not (status := self._status(fleet.nodes[name])):
                    return False
                counts = {peer: len(status["peers"].get(peer, {}).get("sound", ())) for peer in nodes if peer != name}
                short = (peer for peer, count in counts.items() if count < self._paths.get((name, peer), 2))
                lacking[:] = [f"it has too few paths to {peer}" for peer in short]
                self._paths |= {} if lacking else {(name, peer): count for peer, count in counts.items()}
                return not lacking

            hold_down_s = (self._status(fleet.nodes[name]) or {}).get("hold_down_s", 0)
            if not wait_until(is_sound, hold_down_s + _START_LIMIT_S * self._lab.slowness, 0.1):
                where = self._log if self._lab.lends_failover else "journalctl -u ibtestbed-failover there"
                raise LabError(f"Failover is not ready on {name}: {lacking[0]}. See {where}.")

    def _status(self, node: Node) -> Status | None:
        with suppress(ValueError):
            status: Status | None = json.loads(
                node.run(*self._lab.scope.equipment[node.host.name].failover, "status").output
            )
            return status
        return None
