"""From a workload and a transport to the job that a lab will run."""

from pathlib import PurePath
from typing import TypeVar

from ibtestbed.campaign.model import Campaign
from ibtestbed.campaign.plan import Job
from ibtestbed.campaign.protection import Protection
from ibtestbed.campaign.transport import Transport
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
    transport = own.transport if own else None
    return workload, _over(campaign.transport.beneath(transport), transport), protection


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
    try:
        carrier = transport.carrier(workload, nodes, scope)
        ib_timeout, retry_count = transport.timers(carrier, scope)
    except MistakeError as error:
        raise MistakeError(str(error), "transport", *error.location) from None
    path = "verbs" if carrier else "ip"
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
        has_gpus=scope.has_gpus(nodes),
        carrier=carrier,
        ib_timeout=ib_timeout,
        retry_count=retry_count,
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
