"""From a workload and a transport to the job that a lab will run."""

from pathlib import PurePath
from typing import TypeVar

from ibtestbed.campaign.model import Campaign, Transport
from ibtestbed.campaign.plan import Job
from ibtestbed.campaign.protection import Protection
from ibtestbed.campaign.workloads import Workload
from ibtestbed.errors import unknown
from ibtestbed.fabric.scope import Scope
from ibtestbed.schema import MistakeError

_HANG_GRACE_S = 10.0

_Part = TypeVar("_Part", Workload, Transport)


def parts(campaign: Campaign) -> tuple[Workload, Transport, Protection]:
    """Those of a campaign with one scenario at most."""
    own = next(iter(campaign.scenarios), None)
    workload = _over(campaign.workload, own.workload if own else None)
    if own and own.workload and own.workload.folder:
        folder = PurePath(campaign.workload.folder or "", own.workload.folder)
        workload = workload.model_copy(update={"folder": str(folder)})
    protection = own.protection if own and own.protection else campaign.protection
    return workload, _over(campaign.transport, own.transport if own else None), protection


def _over(base: _Part, override: _Part | None) -> _Part:
    """Another workload takes over only the keys that all have."""
    if override is None:
        return base
    shared = set(type(base).model_fields) if type(base) is type(override) else Workload.model_fields.keys() - {"name"}
    return override.model_copy(update={key: getattr(base, key) for key in shared - override.model_fields_set})


def make_job(workload: Workload, transport: Transport, protection: Protection, scope: Scope, home: str) -> Job:
    """``home`` is the campaign's folder. A mistake's place begins with the part's key."""
    try:
        nodes = _nodes(workload, scope)
        workload.check(len(nodes))
    except MistakeError as error:
        raise MistakeError(str(error), "workload", *error.location) from None
    settings, files = workload.settings(), workload.files()
    has_gpus = all(node in scope.equipment and scope.equipment[node].has_gpu for node in nodes)
    is_routed = settings.get("mode") == "replicas"
    path = transport.path or ("verbs" if has_gpus and not is_routed else "ip")
    if path == "verbs" and is_routed:
        raise MistakeError("a router talks to its replicas over TCP, so their path is 'ip'", "transport", "path")
    if path == "ip" and (keys := [key for key in ("ib_timeout", "retry_count") if getattr(transport, key) is not None]):
        raise MistakeError(f"{keys[0]!r} belongs to the path 'verbs', and this job's is 'ip'", "transport", keys[0])
    try:
        protection.check(scope, nodes, path)
    except MistakeError as error:
        raise MistakeError(str(error), "protection", *error.location) from None
    return Job(
        workload=workload.name,
        nodes=nodes,
        steps=workload.count(),
        hang_limit_s=workload.hang_limit or transport.timeout + _HANG_GRACE_S + 1 / settings.get("rate", float("inf")),
        path=path,
        timeout_s=transport.timeout,
        settings=settings,
        folder=str(PurePath(home, workload.folder or "")) if files else None,
        files=tuple(files),
        has_gpus=has_gpus,
        ib_timeout=transport.ib_timeout,
        retry_count=transport.retry_count,
        protection=protection.settings(),
    )


def _nodes(workload: Workload, scope: Scope) -> tuple[str, ...]:
    """By the lab's own names."""
    topology = scope.topology
    if workload.nodes is None:
        if len(topology.compute) < 2:
            raise MistakeError(f"a job needs two nodes, and this lab has only {topology.compute[0]}")
        return topology.compute
    nodes = tuple(map(scope.rename, workload.nodes))
    for number, node in enumerate(nodes):
        if node not in topology.compute:
            raise MistakeError(unknown("node", node, [*topology.compute, *scope.aliases]), "nodes", number)
        if node in nodes[:number]:
            raise MistakeError(f"repeated node {node!r}; each runs one rank", "nodes", number)
    return nodes
