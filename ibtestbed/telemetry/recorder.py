"""What is recorded in the background through a trial: the fabric, and other programs' load on the machine."""

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from ibtestbed import paths
from ibtestbed.clock import now
from ibtestbed.errors import LabError
from ibtestbed.fabric.counters import data_gain
from ibtestbed.fabric.routes import trace
from ibtestbed.fabric.topology import Cable, Port
from ibtestbed.nodes.hosts import Lab
from ibtestbed.plan import Job
from ibtestbed.records import LoadMeasured, PortSample, Routing, Swept
from ibtestbed.slot import Slot
from ibtestbed.telemetry import Method
from ibtestbed.telemetry.collectors import Reader
from ibtestbed.telemetry.poller import Poller, in_background

_MAD_PERIOD_S, _PERFQUERY_PERIOD_S, _LOAD_PERIOD_S = 0.25, 0.5, 0.5
_MOST_PORTS_A_SECOND = 600
_PERFQUERY_TURNS = 4
_BUSY_S = 1.5
_TIE = 0.95


class Recorder:
    """Records the fabric's ports, subnet managers and routing."""

    def __init__(
        self, reader: Reader, job: Job, record: Callable[[PortSample | Routing | Swept], None], time_scale: float
    ) -> None:
        self._topology = topology = reader.topology
        self._job = job
        self._record = record
        self._poller = Poller(topology, [reader.host], reader=reader)
        period_s = _MAD_PERIOD_S if self._poller.method == Method.MAD else _PERFQUERY_PERIOD_S
        self._period_s = max(period_s, len(reader.ports) / _MOST_PORTS_A_SECOND) * time_scale
        self._sweeps = itertools.count(1)
        self._lids: dict[str, int] = {}
        self._tables: dict[str, dict[int, int]] = {}
        kept = 1 + max(2, round(_BUSY_S / period_s))
        self._counters: dict[Port, deque[dict[str, int]]] = {port: deque(maxlen=kept) for port in topology.cable_at}
        self._guard = threading.Lock()

    @contextlib.contextmanager
    def running(self, fail: Callable[[str, BaseException], None]) -> Iterator[None]:
        """Reads in the background, and reads every counter once before the block and once after it.

        A sweep that cannot reach the fabric is left out. ``fail`` is told of any other error, which ends the reading.
        """

        def sweep(turns: int = _PERFQUERY_TURNS) -> None:
            with contextlib.suppress(LabError):
                self._sweep(turns)

        with contextlib.closing(self._poller):
            self._sweep(1)
            with in_background(sweep, self._period_s, partial(fail, "reading the fabric"), at_end=partial(sweep, 1)):
                yield

    def busiest(self, cables: Sequence[Cable]) -> Cable:
        """The cable that carried the most over the last second or so.

        Cables on the job's routes are preferred, since all traffic on the others is someone else's.
        Near ties go to the first, so that repeats choose alike.
        """
        with self._guard:
            topology, lids, tables = self._topology, self._lids, self._tables
        pairs = self._job.port_pairs(topology)
        paths = (trace(topology, tables, source, lids.get(topology.end_name(to), 0)) for source, to in pairs)
        routed = {topology.cable_at[port] for path in paths for port in path or ()}
        cables = [cable for cable in cables if cable in routed] or cables
        with self._guard:
            loads = [sum(itertools.starmap(data_gain, itertools.pairwise(self._counters[c.a]))) for c in cables]
        return next(cable for cable, load in zip(cables, loads, strict=True) if load >= _TIE * max(loads))

    def _sweep(self, turns: int) -> None:
        sweep, number = self._poller.sweep(turns), next(self._sweeps)
        self._read_routing()
        for port, reading in sweep.ports.items():
            if "port_rcv_data" in reading.counters:
                with self._guard:
                    self._counters[port].append(reading.counters)
            self._record(PortSample.of(port, reading, number))
        self._record(Swept(t=sweep.t, sweep=number, masters={str(port): guid for port, guid in sweep.masters.items()}))

    def _read_routing(self) -> None:
        topology = self._topology
        ports = [topology.job_port(host) for host in topology.operators]
        ports += [port for host in topology.compute for port in topology.rails(host)[:4]]
        ports += [port for host in self._job.nodes for port in self._job.ports(topology, host)]
        found = {topology.end_name(port): self._poller.collector.lid(port) for port in dict.fromkeys(ports)}
        # What cannot be reached just now is taken to be as it was last seen.
        lids = self._lids | {host: lid for host, lid in found.items() if lid}
        tables = self._tables | self._poller.collector.tables(set(lids.values()))
        if (lids, tables) != (self._lids, self._tables):
            with self._guard:
                self._lids, self._tables = lids, tables
            self._record(Routing(t=now(), lids=lids, tables=tables))


@dataclass(frozen=True)
class _CoreTimes:
    t: float
    spare_s: float  # Core-seconds so far in which no program ran.
    own_s: float


class LoadMeter:
    """Measures how busy other programs keep the machine that a lab's nodes share with the controller.

    The run's own processes are the controller, its connections to the nodes, its lab and its private InfluxDB.
    All other time that the cores were not idle is foreign. That takes in programs that cannot be seen from a
    container, and time that a hypervisor gave to another guest.
    """

    def __init__(self, lab: Lab) -> None:
        self._connection_programs = {Path(word).name for host in lab.hosts.values() for word in host.shell.enter[:1]}
        self._cores = sorted(os.sched_getaffinity(0))
        holders = (Slot(file.parent).holder() for file in paths.home().glob("*/holder.json"))
        self._roots = {os.getpid(), *(holder["pid"] for holder in holders if holder)}
        self._own: dict[int, psutil.Process] = {}
        self._seen: set[int] = set()
        self._last = self._read()

    def measure(self) -> LoadMeasured:
        """The load since the last measurement."""
        before, after = self._last, self._read()
        self._last, span_s = after, after.t - before.t
        foreign_s = len(self._cores) * span_s - (after.spare_s - before.spare_s) - (after.own_s - before.own_s)
        # A process that ends with nobody to wait for it takes its time out of the sum, and nothing is known.
        foreign_cores = max(0.0, foreign_s / span_s) if after.own_s >= before.own_s else 0.0
        return LoadMeasured(t=after.t, span_s=span_s, cores=len(self._cores), foreign_cores=round(foreign_cores, 3))

    def sample(self) -> LoadMeasured:
        """The load over the next half second."""
        self._last = self._read()
        time.sleep(_LOAD_PERIOD_S)
        return self.measure()

    @contextlib.contextmanager
    def running(self, take: Callable[[LoadMeasured], None], fail: Callable[[str, Exception], None]) -> Iterator[None]:
        """Measures in the background, and once more at the end."""

        def measure() -> None:
            if now() - self._last.t > _LOAD_PERIOD_S / 2:  # The kernel's counts are too coarse for a shorter span.
                take(self.measure())

        self._last = self._read()
        with in_background(measure, _LOAD_PERIOD_S, partial(fail, "measuring the machine's load")):
            yield
        take(self.measure())

    def _read(self) -> _CoreTimes:
        self._adopt_new_processes()
        own_s = 0.0
        for process in self._own.values():
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                own_s += times.user + times.system + times.children_user + times.children_system
        every_core = psutil.cpu_times(percpu=True)
        cores = (every_core[number] for number in self._cores if number < len(every_core))
        # Interrupts are mostly the job's own packets.
        return _CoreTimes(now(), sum(core.idle + core.iowait + core.irq + core.softirq for core in cores), own_s)

    def _adopt_new_processes(self) -> None:
        """Most processes are looked at only once, which keeps the meter cheap on a machine with many."""
        pids = set(psutil.pids())
        self._own = {pid: process for pid, process in self._own.items() if pid in pids}
        parents: dict[psutil.Process, int] = {}
        for pid in pids - self._seen:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                parents[process] = process.ppid()
        while ours := [each for each, parent in parents.items() if self._is_own(each, parent)]:
            for process in ours:
                self._own[process.pid] = process
                del parents[process]
        # A child of the controller may not have become its program yet, so it and its children are asked again.
        undecided = {each.pid for each, parent in parents.items() if parent == os.getpid()}
        while more := {each.pid for each, parent in parents.items() if parent in undecided} - undecided:
            undecided |= more
        self._seen = pids - undecided

    def _is_own(self, process: psutil.Process, parent: int) -> bool:
        """The controller may be a notebook, which has other children too."""
        if process.pid in self._roots or parent != os.getpid():
            return process.pid in self._roots or parent in self._own
        with contextlib.suppress(psutil.Error):
            return process.name() in self._connection_programs
        return False
