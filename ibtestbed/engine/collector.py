"""Records the fabric's counters and routing through a trial."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ibtestbed.engine.nodes import now
from ibtestbed.engine.reader import Reader
from ibtestbed.errors import LabError
from ibtestbed.fabric import readings
from ibtestbed.fabric.routes import trace
from ibtestbed.fabric.topology import Cable, Port
from ibtestbed.store.records import PortSample, Routing

_PERIOD_S = 0.5
_SLOW_EVERY = 4
_BUSY_SAMPLES = 4
_TIE = 0.95

# A switch (as its port 0) or an adapter's port, and whether to read its 64-bit data counters or its errors.
_Probe = tuple[Port, bool]


class Collector:
    """Switch traffic and routing twice a second; errors and the adapters every two seconds."""

    def __init__(self, reader: Reader, record: Callable[[PortSample | Routing], None], slowness: float) -> None:
        self._reader = reader
        self._topology = topology = reader.topology
        self._record = record
        self._period_s = _PERIOD_S * slowness
        switches = [Port(switch.name, 0) for switch in topology.switches]
        adapters = topology.adapter_ports
        data: list[_Probe] = [(port, True) for port in adapters]
        self._fast: list[_Probe] = [(port, True) for port in switches] or data
        self._slow: list[_Probe] = [(port, False) for port in (*switches, *adapters)] + (data if switches else [])
        self._routing: tuple[dict[str, int], dict[str, dict[int, int]]] = ({}, {})
        self._bytes: dict[Port, deque[int]] = {port: deque(maxlen=_BUSY_SAMPLES) for port in topology.cable_at}
        self._guard = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Read in the background, with every counter read once before and once after."""
        stop = threading.Event()

        def loop() -> None:
            for cycle in itertools.count():
                with contextlib.suppress(LabError):
                    self._sweep(self._fast + self._slow[cycle % _SLOW_EVERY :: _SLOW_EVERY])
                if stop.wait(self._period_s - time.monotonic() % self._period_s):
                    return

        self._sweep(self._fast + self._slow)
        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            with contextlib.suppress(LabError):
                self._sweep(self._fast + self._slow)

    def busiest(self, cables: Sequence[Cable], hosts: Sequence[str]) -> Cable:
        """Over the last second or so, of those on the hosts' routes: on the others, all traffic is someone else's.

        Near ties go to the first, so that repeats choose alike.
        """
        topology, (lids, tables) = self._topology, self._routing
        pairs = itertools.permutations(hosts, 2)
        paths = (trace(topology, tables, topology.job_port(source), lids.get(to, 0)) for source, to in pairs)
        routed = {topology.cable_at[port] for path in paths for port in path or ()}
        cables = [cable for cable in cables if cable in routed] or cables
        with self._guard:
            loads = [sum(itertools.starmap(readings.increase, itertools.pairwise(self._bytes[c.a]))) for c in cables]
        return next(cable for cable, load in zip(cables, loads, strict=True) if load >= _TIE * max(loads))

    def _sweep(self, probes: list[_Probe]) -> None:
        links = self._reader.links()
        self._read_routing(links)
        for target, extended in probes:
            first = target if target.number else self._topology.ports_of(target.node)[0]
            if first not in links or not links[first].lid:
                continue
            t, ports = self._reader.counters(first, links[first].lid, extended)
            for number, counters in ports.items():
                if (port := Port(target.node, number)) not in links:
                    continue
                if extended:
                    with self._guard:
                        self._bytes[port].append(counters["port_xmit_data"] + counters["port_rcv_data"])
                else:
                    # These are 32 bits wide here, and stick at their maximum.
                    counters = {name: value for name, value in counters.items() if name not in readings.DATA_COUNTERS}
                link = links[port]
                self._record(PortSample(t=t, port=port, state=link.state, rate_gbps=link.rate_gbps, counters=counters))

    def _read_routing(self, links: dict[Port, readings.Link]) -> None:
        homes = {host: self._topology.job_port(host) for host in self._topology.operators}
        # What cannot be reached just now is taken to be as it was last seen.
        lids = self._routing[0] | {host: links[port].lid for host, port in homes.items() if port in links}
        own = set(lids.values())
        tables = {
            switch: {lid: port for lid, port in table.items() if lid in own}
            for switch, table in self._reader.tables().items()
        }
        if (routing := (lids, self._routing[1] | tables)) != self._routing:
            self._routing = routing
            self._record(Routing(t=now(), lids=routing[0], tables=routing[1]))
