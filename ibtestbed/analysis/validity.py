"""Whether a trial proved itself. That never depends on its outcome."""

from ibtestbed.analysis.exposure import stayed
from ibtestbed.analysis.timeline import Timeline
from ibtestbed.fabric.routes import directed_routes
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.faults.kinds import KINDS

_LEAST_MASTERLESS_S = 1.0


def invalid_reason(timeline: Timeline, topology: Topology) -> str | None:
    if timeline.events_damage:
        return timeline.events_damage
    if timeline.ended is None or timeline.ended.ending == "interrupted":
        return "the run was interrupted"
    if timeline.ended.ending == "broken":
        return f"the testbed failed: {timeline.ended.reason}"
    if (lost_s := _master_lost_s(timeline, topology)) is not None:
        return f"the testbed failed: no subnet manager answered from {lost_s:.1f} s on, and no fault explains that"
    if timeline.transport["fallback"]:
        return str(timeline.transport["fallback"])
    for fault in timeline.faults:
        if fault.phases_s.keys() - {"skipped"} and not fault.is_read_back:
            return f"{fault.plan.kind} on {fault.plan.target} was not verified: {fault.detail or 'no read-back'}"
        if fault.plan.kind == "drain" and fault.is_verified and (cable := stayed(timeline, topology, fault)):
            return f"the drain of {fault.plan.target} was not verified: the job's traffic stayed on {cable}"
    if timeline.faults and not any(fault.is_verified for fault in timeline.faults):
        return "the job ended before any fault was due; make it longer, or give the fault an earlier `at`"
    return None


def _master_lost_s(timeline: Timeline, topology: Topology) -> float | None:
    """When a subnet lost its master for good, by something other than the trial's faults."""
    fired = [fault for fault in timeline.faults if "started" in fault.phases_s]
    if any(fault.plan.kind == "sm_down" or fault.plan.kind not in KINDS for fault in fired):
        return None
    hit = {cable for fault in fired for cable in fault.cables}
    for asker in sorted({asker for sweep in timeline.sweeps for asker in sweep.masters}):
        asked = [sweep for sweep in timeline.sweeps if asker in sweep.masters]
        answered = [place for place, sweep in enumerate(asked) if sweep.masters[asker]]
        if not answered or not (silent := asked[answered[-1] + 1 :]):
            continue
        master = topology.by_port_guid.get(asked[answered[-1]].masters[asker] or 0)
        host = topology.host_of.get(Port.parse(asker))
        if not master or not host or silent[-1].t - silent[0].t < _LEAST_MASTERLESS_S:
            continue
        # A master that a fault cut off may take long to be heard again, and its standby to take over.
        in_sight = directed_routes(topology, host, hit)
        ports = topology.ports_of(master.name)
        is_reachable = master.name in in_sight or all(
            topology.cable_at[port] not in hit and topology.peer(port).node in in_sight for port in ports[:1]
        )
        if is_reachable:
            return silent[0].t - timeline.origin
    return None
