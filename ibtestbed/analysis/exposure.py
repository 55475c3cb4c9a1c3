"""Where a job's traffic went, and whether a fault met it."""

from collections.abc import Iterable
from itertools import permutations

from ibtestbed.analysis.timeline import FaultHistory, Timeline
from ibtestbed.fabric.routes import trace
from ibtestbed.fabric.topology import Cable, Port, Topology

Paths = dict[tuple[str, str], list[Port] | None]

LOOK_BACK_S = 1.0
# Of the peak on the job's own host cables. Management packets put a little traffic on every cable.
_LEAST_SHARE = 0.05


def job_paths(timeline: Timeline, topology: Topology, at_s: float) -> Paths:
    """From each of the job's nodes to each other one, by the subnet manager's tables."""
    routing = timeline.routing_at(at_s)
    if routing is None:
        return {}

    def path(source: str, to: str) -> list[Port] | None:
        return trace(topology, routing.tables, topology.job_port(source), routing.lids.get(to, 0))

    # A node that its own switch has no route to is off the fabric, and cannot send either.
    pairs = permutations(timeline.trial.job.nodes, 2)
    return {(source, to): path(source, source) and path(source, to) for source, to in pairs}


def cables_on(paths: Iterable[list[Port] | None], topology: Topology) -> set[Cable]:
    return {topology.cable_at[port] for path in paths for port in path or ()}


def is_exposed(timeline: Timeline, topology: Topology, fault: FaultHistory) -> bool:
    """Whether a cable of the fault carried the job's data or its acknowledgements, just before or during."""
    if "effective" not in fault.phases_s:
        return False
    started_s, last_s = fault.phases_s["started"], fault.last_moment_s
    # On a shared fabric, other cables may carry far more than the job does.
    own = [timeline.traffic.get(topology.cable_at[topology.job_port(host)]) for host in timeline.trial.job.nodes]
    least = _LEAST_SHARE * max((float(traffic.rates().max(initial=0)) for traffic in own if traffic), default=0.0)
    for start_s, end_s in [(started_s - LOOK_BACK_S, started_s), (started_s, last_s)]:
        busy = {cable for cable, traffic in timeline.traffic.items() if traffic.rate(start_s, end_s) > least}
        paths = job_paths(timeline, topology, end_s)
        for (source, to), path in paths.items():
            # Acknowledgements are too small to tell from management packets, so the way back is taken to carry them.
            both_ways = cables_on([path, paths[to, source]], topology)
            if path and cables_on([path], topology) <= busy and not both_ways.isdisjoint(fault.cables):
                return True
    return False
