"""Which network a job really used."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ibtestbed.campaign.plan import Job
from ibtestbed.fabric.retries import budget_s
from ibtestbed.store.records import AdapterCounted, Completed, Event, RankConnected, RankFlows

TELLING = (RankConnected, RankFlows, AdapterCounted, Completed)
_LEAST_BYTES = 16_000  # Less may be no more than the ranks' greetings.


def describe_transport(job: Job, events: Sequence[Event]) -> dict[str, Any]:
    """``fallback`` says how it left the fabric, if it did."""
    connections = [each for each in events if isinstance(each, RankConnected)]
    latest = {each.rank: each.flows for each in events if isinstance(each, RankFlows)}
    ours = {flow.address for flows in latest.values() for flow in flows}
    flows = [flow for own in latest.values() for flow in own if flow.peer in ours]
    carried: Counter[str] = Counter()
    strays: Counter[str] = Counter()
    for flow in flows:
        carried[flow.interface] += flow.bytes
        strays[flow.interface] += 0 if flow.on_fabric else flow.bytes
    backend = next((each.backend for each in connections), None)
    networks = [each.network for each in connections if each.network]
    network = next((name for name in networks if name in ("Socket", "RoCE")), next(iter(networks), None))
    fallback = None
    is_emulated = job.carrier == "emulation"
    if job.path == "verbs" and not is_emulated:
        if (backend != "verbs" and network in ("Socket", "RoCE")) or backend == "gloo":
            fallback = f"the job was to use InfiniBand verbs, and fell back to {network or 'Gloo over TCP'}"
    elif strays.total() >= max(_LEAST_BYTES, carried.total() / 4):
        to, wanted = ("TCP", "the queue pairs") if is_emulated else ("Ethernet", "the fabric")
        fallback = f"the job fell back to {to}: its data left by {strays.most_common(1)[0][0]}, not by {wanted}"
    is_tcp = job.path == "ip" or is_emulated or network == "Socket" or backend == "gloo"
    hw_counters: Counter[str] = Counter()
    completions: Counter[str] = Counter()
    for event in events:
        if isinstance(event, AdapterCounted):
            hw_counters.update(event.hw_counters)
        elif isinstance(event, Completed):
            completions.update(event.completions)
    return {
        "path": job.path,
        "emulated": is_emulated,
        "timeout_s": job.timeout_s,
        "ib_timeout": job.ib_timeout,
        "retry_count": job.retry_count,
        "retry_budget_s": budget_s(job.ib_timeout, job.retry_count)
        if job.ib_timeout and job.retry_count is not None
        else None,
        "backend": backend,
        "network": network,
        "interface": carried.most_common(1)[0][0] if carried and is_tcp else None,
        "fallback": fallback,
        "hw_counters": dict(sorted(hw_counters.items())),
        "completions": dict(sorted(completions.items())),
    }
