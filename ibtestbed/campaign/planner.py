"""Checks a campaign against its fabric, and lays out its trials."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from ibtestbed.campaign.model import Campaign, Scenario, Transport, Workload
from ibtestbed.campaign.placement import Placement
from ibtestbed.campaign.plan import BASELINE, Job, Plan, PlannedFault, Trial
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.builtin import TOPOLOGIES
from ibtestbed.fabric.region import region
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Topology
from ibtestbed.faults.base import Fault
from ibtestbed.schema import Location, MistakeError

MAX_TRIALS = 10_000
# A cable is out of use for a moment before and after its fault, while its port is read and its link trains.
_MARGIN_S = 0.25
_HANG_GRACE_S = 10.0

_Part = TypeVar("_Part", Workload, Transport)


def make_plan(campaign: Campaign, scope: Scope, only: Sequence[str]) -> Plan:
    """Each repeat runs every scenario, each after its own baseline, so that drift touches all alike."""
    topology = scope.topology or TOPOLOGIES[campaign.topology]
    _check_names(campaign, only)
    workload = _on_hosts(campaign.workload, topology, scope, ("workload",))
    chosen = {}
    for number, scenario in enumerate(campaign.scenarios):
        if not only or scenario.name in only:
            where = ("scenarios", number)
            own = scenario.workload and _on_hosts(scenario.workload, topology, scope, (*where, "workload"))
            job = _job(_over(workload, own), _over(campaign.transport, scenario.transport), topology)
            chosen[scenario.name] = job, _plan_faults(scenario, Placement(topology, scope), where)
    if not chosen or BASELINE in only:
        chosen = {BASELINE: (_job(workload, campaign.transport, topology), ()), **chosen}

    trials: list[Trial] = []

    def add(name: str, repeat: int, job: Job, faults: tuple[PlannedFault, ...], baseline_id: str | None) -> str:
        if len(trials) == MAX_TRIALS:
            raise MistakeError(f"the campaign has more than {MAX_TRIALS:,} trials; lower 'repeats'", "repeats")
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "scenario"
        trial_id = f"{len(trials) + 1:03d}-{slug}-r{repeat}"
        seed = campaign.seed + repeat - 1
        fault_seed = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:4])
        trials.append(Trial(trial_id, name, repeat, baseline_id or trial_id, job, faults, seed, fault_seed))
        return trial_id

    for repeat in range(1, campaign.repeats + 1):
        baselines: dict[Job, str] = {}
        for name, (job, faults) in chosen.items():
            if job not in baselines:
                baselines[job] = add(BASELINE, repeat, job, (), None)
            if faults:
                add(name, repeat, job, faults, baselines[job])
    expectations = {s.name: s.expect.expectations() for s in campaign.scenarios if s.expect and s.name in chosen}
    hit = {cable for _, faults in chosen.values() for fault in faults for cable in fault.cables}
    return Plan(campaign.name, region(topology, hit), tuple(trials), expectations)


def _check_names(campaign: Campaign, only: Sequence[str]) -> None:
    names = [scenario.name for scenario in campaign.scenarios]
    for name in only:
        if name != BASELINE and name not in names:
            raise InputError(f"--only: {unknown('scenario', name, [BASELINE, *names])}")
    for number, name in enumerate(names):
        if name == BASELINE:
            raise MistakeError(
                "'baseline' is added to every campaign; choose another name", "scenarios", number, "name"
            )
        if name in names[:number]:
            raise MistakeError(f"repeated scenario name {name!r}", "scenarios", number, "name")


def _on_hosts(workload: Workload, topology: Topology, scope: Scope, where: Location) -> Workload:
    """With the lab's own names for its nodes."""
    if workload.nodes is None:
        if len(topology.compute) < 2:
            raise MistakeError(f"a job needs two nodes, and this lab has only {topology.compute[0]}", *where)
        return workload
    nodes = tuple(map(scope.rename, workload.nodes))
    for number, node in enumerate(nodes):
        if node not in topology.compute:
            raise MistakeError(unknown("node", node, [*topology.compute, *scope.aliases]), *where, "nodes", number)
        if node in nodes[:number]:
            raise MistakeError(f"repeated node {node!r}; each runs one rank", *where, "nodes", number)
    return workload.model_copy(update={"nodes": nodes})


def _over(base: _Part, override: _Part | None) -> _Part:
    if override is None:
        return base
    return base.model_copy(update={name: getattr(override, name) for name in override.model_fields_set})


def _job(workload: Workload, transport: Transport, topology: Topology) -> Job:
    return Job(
        workload=workload.name,
        nodes=workload.nodes or topology.compute,
        steps=workload.steps,
        batch_size=workload.batch_size,
        learning_rate=workload.learning_rate,
        hang_limit_s=workload.hang_limit or transport.timeout + _HANG_GRACE_S,
        path=transport.path,
        timeout_s=transport.timeout,
    )


def _plan_faults(scenario: Scenario, placement: Placement, where: Location) -> tuple[PlannedFault, ...]:
    faults = scenario.faults

    @contextmanager
    def blaming_target(number: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise MistakeError(str(error), *where, "faults", number, "target") from None

    options = []
    for number, fault in enumerate(faults):
        if fault.needs not in placement.scope.capabilities:
            message = f"this lab cannot produce {fault.kind!r}; --only runs the other scenarios"
            raise MistakeError(message, *where, "faults", number, "kind")
        with blaming_target(number):
            options.append(placement.options(fault))
    planned = []
    for number, fault in enumerate(faults):
        cuts = [n for n, other in enumerate(faults) if n != number and other.cuts and _overlap(fault, other)]
        also_cut = {cable for n in cuts for cables in options[n] for cable in cables}
        with blaming_target(number):
            if fault.cuts and (
                shared := [cable for cables in options[number] for cable in cables if cable in also_cut]
            ):
                raise ValueError(
                    f"{fault.target!r} and another fault may both cut {shared[0]} at one time; "
                    f"keep them {_MARGIN_S:g}s apart, or name different cables"
                )
            planned.append(placement.place(fault, options[number], also_cut))
    return tuple(planned)


def _overlap(one: Fault, other: Fault) -> bool:
    return one.at < other.at + other.duration + _MARGIN_S and other.at < one.at + one.duration + _MARGIN_S
