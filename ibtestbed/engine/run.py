"""Runs a plan's trials on a lab, one after another."""

import os
import platform
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from typing import Protocol

from ibtestbed import __version__, paths
from ibtestbed.campaign.plan import Plan, Trial
from ibtestbed.engine.ansible import Ansible
from ibtestbed.engine.collector import active_cables, best_observer
from ibtestbed.engine.nodes import Fleet, now
from ibtestbed.engine.trial import TrialRun
from ibtestbed.errors import LabError
from ibtestbed.fabric.topology import Cable
from ibtestbed.labs.lab import Lab
from ibtestbed.slot import Slot, wait_until
from ibtestbed.store.influx_points import to_line
from ibtestbed.store.influx_server import Server
from ibtestbed.store.influx_writer import InfluxWriter
from ibtestbed.store.records import Event, PortSample, RunInfo
from ibtestbed.store.runfolder import RunFolder

_SETTLE_LIMIT_S = 45.0  # OpenSM may wait for its periodic sweep before it raises a port.
_MOST_BROKEN = 3


class Watcher(Protocol):
    def begin(self, activity: str, trial: Trial | None = None) -> None: ...
    def see(self, event: Event) -> None: ...
    def warn(self, text: str) -> None: ...


@contextmanager
def sole_run() -> Iterator[None]:
    """Two runs on one lab would measure each other's faults."""
    lock = Slot(paths.home() / "run").take()
    if lock is None:
        raise LabError(f"Another run is using {paths.home()}. Wait for it, or set IBTESTBED_HOME to another folder.")
    with lock:
        yield


def describe_run(plan: Plan, lab: Lab) -> RunInfo:
    libraries = {name: version(name) for name in ("torch", "ansible-core", "ansible-runner", "scikit-learn")}
    machine = {
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": str(os.cpu_count()),
    }
    return RunInfo(
        id=f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}",
        started=now(),
        lab=lab.name,
        caveats=lab.caveats,
        versions={"ibtestbed": __version__, **libraries, **lab.versions, **machine},
        plan=plan,
    )


class Run:
    def __init__(self, info: RunInfo, lab: Lab, folder: RunFolder, watcher: Watcher) -> None:
        self._info = info
        self._lab = lab
        self._folder = folder
        self._watcher = watcher
        self._ansible = Ansible(lab, folder.logs / "ansible.log")
        self._observers = {trial.id: best_observer(trial, lab.topology) for trial in info.plan.trials}
        used = [host for trial in info.plan.trials for host in (*trial.job.nodes, *(f.host for f in trial.faults))]
        self._hosts = sorted({*self._observers.values(), *used})
        self._healthy: set[Cable] | None = None

    def execute(self, influx: Server) -> None:
        self._watcher.begin("deploying")
        if left := self._ansible.deploy(self._hosts):
            self._watcher.warn(f"An earlier run had left faults on {', '.join(left)}. They are now undone.")
        with closing(InfluxWriter(influx, self._watcher.warn)) as writer, ExitStack() as session:
            # The agents import torch while the faults are being armed.
            fleet = session.enter_context(closing(Fleet(self._lab, self._hosts)))
            self._watcher.begin("arming")
            self._ansible.arm(self._info.plan.trials)
            broken = 0
            for trial in self._info.plan.trials:
                self._watcher.begin("preparing", trial)
                if broken or not fleet.is_whole():
                    session.close()
                    fleet = session.enter_context(closing(Fleet(self._lab, self._hosts)))
                self._prepare(trial, fleet)
                problem = self._run_trial(trial, fleet, writer)
                broken = broken + 1 if problem else 0
                if broken == _MOST_BROKEN:
                    raise LabError(f"The testbed failed in {broken} trials in a row: {problem}.")

    def _prepare(self, trial: Trial, fleet: Fleet) -> None:
        """A trial starts only on the fabric that the run started on."""
        topology = self._lab.topology
        for node in fleet.nodes.values():
            node.synchronise()
        observer = fleet.nodes[self._observers[trial.id]]
        if self._healthy is None:
            self._healthy = active_cables(observer, topology)
            if down := set(topology.cables) - self._healthy:
                self._watcher.warn(f"These cables were down before the run began: {_list(down)}.")
        healthy = self._healthy
        if not wait_until(lambda: healthy <= active_cables(observer, topology), _SETTLE_LIMIT_S, 0.2):
            down = healthy - active_cables(observer, topology)
            raise LabError(f"These cables did not become Active again: {_list(down)}. Is a subnet manager running?")

    def _run_trial(self, trial: Trial, fleet: Fleet, influx: InfluxWriter) -> str:
        """What broke, if anything did."""
        with closing(self._folder.start_trial(trial)) as writer:

            def record(item: Event | PortSample) -> None:
                writer.write(item)
                if line := to_line(self._info, trial, item):
                    influx.add(line)
                if not isinstance(item, PortSample):
                    self._watcher.see(item)

            run = TrialRun(trial, self._lab, fleet, fleet.nodes[self._observers[trial.id]], record, writer.log)
            try:
                ended = run.run()
            finally:
                if run.may_have_left_faults:
                    self._watcher.begin("undoing faults")
                    self._ansible.recover()
        if ended.reason:
            self._watcher.warn(f"Trial {trial.id} is invalid: {ended.reason}.")
        return ended.reason


def _list(cables: set[Cable]) -> str:
    return ", ".join(map(str, sorted(cables)))
