"""Where a job's traffic went, and whether a fault met it."""

from itertools import permutations

from ibtestbed.analysis.timeline import FaultHistory, Timeline
from ibtestbed.fabric.routes import trace
from ibtestbed.fabric.topology import Cable, Port, Topology

Paths = dict[tuple[str, str], list[Port] | None]

LOOK_BACK_S = 1.0
# Of the busiest cable's peak. Management packets put a little traffic on every cable.
_LEAST_SHARE = 0.05


def job_paths(timeline: Timeline, topology: Topology, at_s: float) -> Paths:
    """From each of the job's nodes to each other one, by the subnet manager's tables."""
    routing = timeline.routing_at(at_s)
    if routing is None:
        return {}
    return {
        (source, to): trace(topology, routing.tables, Port(source, 1), routing.lids.get(to, 0))
        for source, to in permutations(timeline.trial.job.nodes, 2)
    }


def cables_on(paths: Paths, topology: Topology) -> set[Cable]:
    return {topology.cable_at[port] for path in paths.values() for port in path or ()}


def is_exposed(timeline: Timeline, topology: Topology, fault: FaultHistory) -> bool:
    """Whether a cable of the fault lay on one of the job's paths and carried its traffic, just before or during."""
    if "effective" not in fault.phases_s:
        return False
    started_s = fault.phases_s["started"]
    end_s = fault.phases_s.get("reverted", timeline.progress.end_s)
    routed: set[Cable] = set()
    for at_s in [started_s, *(at_s for at_s, _ in timeline.routings if started_s < at_s <= end_s)]:
        routed |= cables_on(job_paths(timeline, topology, at_s), topology)
    spans = [(started_s - LOOK_BACK_S, started_s), (started_s, end_s)]
    peaks = {cable: max(traffic.rate(*span) for span in spans) for cable, traffic in timeline.traffic.items()}
    busiest = max(
        (float(traffic.rates().max(initial=0)) for traffic in timeline.traffic.values()), default=0.0
    )
    return any(peaks.get(cable, 0.0) > _LEAST_SHARE * busiest for cable in routed.intersection(fault.cables))
