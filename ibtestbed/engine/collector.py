"""Reads the fabric with the InfiniBand tools, from one host."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ibtestbed.campaign.plan import Trial
from ibtestbed.engine.nodes import Node
from ibtestbed.errors import LabError
from ibtestbed.fabric import readings
from ibtestbed.fabric.routes import directed_routes
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults.kinds import KINDS
from ibtestbed.store.records import PortSample, Routing

_PERIOD_S = 0.5
_SLOW_EVERY = 4
_BUSY_SAMPLES = 4
_TIE = 0.95

# A switch (as its port 0) or an adapter's port, and whether to read its 64-bit data counters or its errors.
_Probe = tuple[Port, bool]


def best_observer(trial: Trial, topology: Topology) -> str:
    """The host that keeps most switches in sight through the trial's cuts."""
    cuts = [fault for fault in trial.faults if KINDS[fault.kind].cuts]
    cut = {cable for fault in cuts for variant in fault.variants for cable in variant.cables}
    return max(topology.operators, key=lambda host: len(directed_routes(topology, host, cut)))


def read_links(node: Node, topology: Topology) -> dict[Port, readings.Link]:
    """The ports that can be reached from the node."""
    links = readings.parse_links(node.run("iblinkinfo", "-l").output)
    keys = {port: (topology.by_name[port.node].port_guid(port.number), port.number) for port in topology.cable_at}
    return {port: links[key] for port, key in keys.items() if key in links}


def active_cables(node: Node, topology: Topology) -> set[Cable]:
    links = read_links(node, topology)
    return {cable for cable in topology.cables if all(end in links and links[end].state == "Active" for end in cable)}


class Collector:
    """Switch traffic and routing twice a second; errors and the adapters every two seconds."""

    def __init__(self, node: Node, topology: Topology, record: Callable[[PortSample | Routing], None]) -> None:
        self._node = node
        self._topology = topology
        self._record = record
        switches = [Port(switch.name, 0) for switch in topology.switches]
        adapters = topology.adapter_ports
        self._fast: list[_Probe] = [(port, True) for port in switches]
        self._slow: list[_Probe] = [(port, False) for port in (*switches, *adapters)] + [(p, True) for p in adapters]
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
                if stop.wait(_PERIOD_S - time.monotonic() % _PERIOD_S):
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

    def busiest(self, cables: Sequence[Cable]) -> Cable:
        """Over the last second or so. Near ties go to the first, so that repeats choose alike."""
        with self._guard:
            loads = [sum(itertools.starmap(readings.increase, itertools.pairwise(self._bytes[c.a]))) for c in cables]
        return next(cable for cable, load in zip(cables, loads, strict=True) if load >= _TIE * max(loads))

    def _sweep(self, probes: list[_Probe]) -> None:
        links = read_links(self._node, self._topology)
        self._read_routing(links)
        for target, extended in probes:
            ports = [target] if target.number else self._topology.ports_of(target.node)
            if ports[0] not in links or not links[ports[0]].lid:
                continue
            lid = str(links[ports[0]].lid)
            which = [lid, str(target.number)] if target.number else ["-a", "-l", lid]
            answer = self._node.run("perfquery", *(["-x"] if extended else []), *which)
            for number, counters in readings.parse_counters(answer.output).items():
                if (port := Port(target.node, number)) not in links:
                    continue
                if extended:
                    with self._guard:
                        self._bytes[port].append(counters["port_xmit_data"] + counters["port_rcv_data"])
                else:
                    # These are 32 bits wide here, and stick at their maximum.
                    counters = {name: value for name, value in counters.items() if name not in readings.DATA_COUNTERS}
                link = links[port]
                self._record(
                    PortSample(t=answer.t, port=port, state=link.state, rate_gbps=link.rate_gbps, counters=counters)
                )

    def _read_routing(self, links: dict[Port, readings.Link]) -> None:
        answer = self._node.run("dump_fts", "-n")
        known = self._topology.by_guid
        tables = {
            known[guid].name: table for guid, table in readings.parse_tables(answer.output).items() if guid in known
        }
        # What cannot be reached just now is taken to be as it was last seen.
        lids = {a.name: links[Port(a.name, 1)].lid for a in self._topology.adapters if Port(a.name, 1) in links}
        routing = self._routing[0] | lids, self._routing[1] | tables
        if routing != self._routing:
            self._routing = routing
            self._record(Routing(t=answer.t, lids=routing[0], tables=routing[1]))
