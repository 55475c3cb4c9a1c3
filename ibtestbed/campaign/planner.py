"""Checks a campaign against its fabric, and lays out its trials."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import TypeVar

from ibtestbed.campaign.model import Campaign, Scenario, Transport, Workload
from ibtestbed.campaign.plan import BASELINE, Job, Plan, PlannedFault, Trial, Variant
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.topology import Cable, Topology
from ibtestbed.faults import targets
from ibtestbed.faults.base import Fault
from ibtestbed.schema import Location, MistakeError

MAX_TRIALS = 10_000
# A cable is out of use for a moment before and after its fault, while its port is read and its link trains.
_MARGIN_S = 0.25
_HANG_GRACE_S = 10.0

_Part = TypeVar("_Part", Workload, Transport)


def make_plan(campaign: Campaign, topology: Topology, capabilities: Collection[str], only: Sequence[str]) -> Plan:
    """Each repeat runs every scenario, each after its own baseline, so that drift touches all alike."""
    _check_names(campaign)
    _check_nodes(campaign.workload, topology, ("workload",))
    setups = {}
    for number, scenario in enumerate(campaign.scenarios):
        where = ("scenarios", number)
        _check_nodes(scenario.workload, topology, (*where, "workload"))
        job = _job(
            _over(campaign.workload, scenario.workload),
            _over(campaign.transport, scenario.transport),
            topology,
        )
        setups[scenario.name] = job, _plan_faults(scenario, topology, capabilities, where)
    for name in only:
        if name != BASELINE and name not in setups:
            raise InputError(f"--only: {unknown('scenario', name, [BASELINE, *setups])}")
    chosen = {name: setup for name, setup in setups.items() if not only or name in only}
    if not chosen or BASELINE in only:
        chosen = {BASELINE: (_job(campaign.workload, campaign.transport, topology), ()), **chosen}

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
    return Plan(campaign.name, topology, tuple(trials), expectations)


def _check_names(campaign: Campaign) -> None:
    names = [scenario.name for scenario in campaign.scenarios]
    for number, name in enumerate(names):
        if name == BASELINE:
            raise MistakeError(
                "'baseline' is added to every campaign; choose another name", "scenarios", number, "name"
            )
        if name in names[:number]:
            raise MistakeError(f"repeated scenario name {name!r}", "scenarios", number, "name")


def _check_nodes(workload: Workload | None, topology: Topology, where: Location) -> None:
    nodes = (workload and workload.nodes) or ()
    for number, node in enumerate(nodes):
        if node not in topology.compute:
            raise MistakeError(unknown("node", node, topology.compute), *where, "nodes", number)
        if node in nodes[:number]:
            raise MistakeError(f"repeated node {node!r}; each runs one rank", *where, "nodes", number)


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


def _plan_faults(
    scenario: Scenario, topology: Topology, capabilities: Collection[str], where: Location
) -> tuple[PlannedFault, ...]:
    faults = scenario.faults
    options = []
    for number, fault in enumerate(faults):
        if fault.needs not in capabilities:
            raise MistakeError(f"this lab cannot produce {fault.kind!r}", *where, "faults", number, "kind")
        try:
            options.append(targets.candidates(topology, fault.target))
        except ValueError as error:
            raise MistakeError(str(error), *where, "faults", number, "target") from None
    planned = []
    for number, fault in enumerate(faults):
        cuts = [n for n, other in enumerate(faults) if n != number and other.cuts and _overlap(fault, other)]
        also_cut = {cable for n in cuts for cables in options[n] for cable in cables}
        try:
            planned.append(_place(fault, options[number], also_cut, topology))
        except ValueError as error:
            raise MistakeError(str(error), *where, "faults", number, "target") from None
    return tuple(planned)


def _overlap(one: Fault, other: Fault) -> bool:
    return one.at < other.at + other.duration + _MARGIN_S and other.at < one.at + one.duration + _MARGIN_S


def _place(fault: Fault, options: list[tuple[Cable, ...]], also_cut: set[Cable], topology: Topology) -> PlannedFault:
    """Find a host that can inject the fault and undo it, whatever else is down at the time."""
    if fault.cuts and (shared := [cable for cables in options for cable in cables if cable in also_cut]):
        raise ValueError(
            f"{fault.target!r} and another fault may both cut {shared[0]} at one time; "
            f"keep them {_MARGIN_S:g}s apart, or name different cables"
        )
    for host in topology.operators:
        sites = [fault.sites(topology, host, cables, also_cut) for cables in options]
        if all(sites):
            variants = tuple(Variant(cables, tuple(each or ())) for cables, each in zip(options, sites, strict=True))
            return PlannedFault(fault.kind, fault.target, fault.at, fault.duration, fault.parameters(), host, variants)
    raise ValueError(
        f"no host could reach {fault.target!r} to undo this fault while the overlapping cuts are in place; "
        "keep them apart in time, or name single cables"
    )
