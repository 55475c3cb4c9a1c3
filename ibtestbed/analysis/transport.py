"""Which network a job really used."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ibtestbed.campaign.plan import Job
from ibtestbed.store.records import RankConnected, RankFlows

_LEAST_BYTES = 16_000  # Less may be no more than the ranks' greetings.


def describe_transport(job: Job, connections: Sequence[RankConnected], looks: Sequence[RankFlows]) -> dict[str, Any]:
    """``fallback`` says how it left the fabric, if it did."""
    latest = {look.rank: look.flows for look in looks}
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
    if job.path == "verbs":
        if network in ("Socket", "RoCE") or backend == "gloo":
            fallback = f"the job was to use InfiniBand verbs, and fell back to {network or 'Gloo over TCP'}"
    elif strays.total() >= max(_LEAST_BYTES, carried.total() / 4):
        fallback = f"the job fell back to Ethernet: its data left by {strays.most_common(1)[0][0]}, not by the fabric"
    is_tcp = job.path == "ip" or network == "Socket" or backend == "gloo"
    return {
        "path": job.path,
        "timeout_s": job.timeout_s,
        "ib_timeout": job.ib_timeout,
        "retry_count": job.retry_count,
        "backend": backend,
        "network": network,
        "interface": carried.most_common(1)[0][0] if carried and is_tcp else None,
        "fallback": fallback,
    }
