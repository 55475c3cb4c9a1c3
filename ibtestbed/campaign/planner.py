"""Checks a campaign against its fabric, and lays out its trials."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from ibtestbed.campaign.model import Campaign, Transport, Workload
from ibtestbed.campaign.placement import Placement
from ibtestbed.campaign.plan import BASELINE, Job, Plan, PlannedFault, Trial
from ibtestbed.campaign.sweeps import Point
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.region import region
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Topology
from ibtestbed.faults.base import Ground
from ibtestbed.faults.timing import MAX_FAULTS
from ibtestbed.schema import Location, MistakeError

MAX_TRIALS = 10_000
_MAX_ALL_FAULTS = 50_000
_HANG_GRACE_S = 10.0

_Part = TypeVar("_Part", Workload, Transport)


def choose(campaign: Campaign, points: Sequence[Point], only: Sequence[str]) -> list[Point]:
    """The points to run, once it is clear that they are not too many. No lab is needed for this."""
    _check_names(campaign, only)
    chosen = [p for p in points if p.number is not None and (not only or p.campaign.scenarios[0].name in only)]
    if not chosen or BASELINE in only:
        chosen[:0] = [point for point in points if point.number is None]
    faults = 0
    for point in chosen:
        entries = [entry for scenario in point.campaign.scenarios for entry in scenario.faults]
        if (count := sum(len(entry) * entry[0].expected_count for entry in entries)) > MAX_FAULTS:
            message = f"with its repeats and ramps, this scenario has over {MAX_FAULTS} faults"
            raise MistakeError(message, "scenarios", point.number or 0, "faults")
        faults += count * campaign.repeats
    trials = len({_parts(point) for point in chosen}) + sum(point.number is not None for point in chosen)
    if trials * campaign.repeats > MAX_TRIALS or faults > _MAX_ALL_FAULTS:
        message = f"the campaign has more than {MAX_TRIALS:,} trials or {_MAX_ALL_FAULTS:,} faults; lower 'repeats'"
        raise MistakeError(message, "repeats")
    return chosen


def make_plan(campaign: Campaign, points: Sequence[Point], scope: Scope) -> Plan:
    """Each repeat runs every point, each after its own baseline, so that drift touches all alike."""
    settings = [_Setting(point, scope) for point in points]
    trials: list[Trial] = []

    def add(name: str, repeat: int, setting: _Setting, baseline: Trial | None) -> Trial:
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "scenario"
        own_id, seed = f"{len(trials) + 1:03d}-{slug}-r{repeat}", campaign.seed + repeat - 1
        fault_seed = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:4])
        faults = setting.faults(fault_seed) if baseline else ()
        params, label = setting.point.params(not baseline), setting.point.label(not baseline)
        trial = Trial(
            own_id, name, repeat, own_id, setting.job, faults, seed, fault_seed, params, label, setting.machinery
        )
        trials.append(replace(trial, baseline_id=baseline.id) if baseline else trial)
        return trials[-1]

    for repeat in range(1, campaign.repeats + 1):
        baselines: dict[object, Trial] = {}
        for setting in settings:
            key = setting.job, frozenset(cable for each in setting.machinery for cable in each.cables)
            if key not in baselines:
                baselines[key] = add(BASELINE, repeat, setting, None)
            for scenario in setting.point.campaign.scenarios:
                add(scenario.name, repeat, setting, baselines[key])
    if "verbs" not in scope.capabilities and any(setting.job.path == "verbs" for setting in settings):
        raise MistakeError("no workload can use the path 'verbs' on this lab; did you mean 'ip'?", "transport", "path")
    scenarios = [scenario for point in points for scenario in point.campaign.scenarios]
    expectations = {scenario.name: scenario.expect.expectations() for scenario in scenarios if scenario.expect}
    hit = {cable for trial in trials for fault in trial.faults for cable in fault.cables}
    return Plan(campaign.name, region(scope.topology, hit), tuple(trials), expectations)


class _Setting:
    """A point on a lab."""

    def __init__(self, point: Point, scope: Scope) -> None:
        self.point = point
        self._where: Location = () if point.number is None else ("scenarios", point.number)
        scenario = next(iter(point.campaign.scenarios), None)
        workload, transport = _parts(point)
        names_nodes = scenario and scenario.workload and scenario.workload.nodes
        workload = _on_hosts(workload, scope, (*(self._where if names_nodes else ()), "workload"))
        self.job = _job(workload, transport, scope.topology)
        entries = scenario.faults if scenario else ()
        with self._blaming():
            for number, (fault, *_) in enumerate(entries):
                if (fault.at_step or 0) >= self.job.steps:
                    raise MistakeError(f"the job ends at step {self.job.steps}", "faults", number, "at_step")
            self._placement = Placement(entries, Ground(scope, self.job.nodes, self.job.path))
            self.machinery = self._placement.machinery
            is_random = any(entry[0].mean_interval for entry in entries)
            self._fixed = None if is_random else self._placement.faults(0)

    def faults(self, seed: int) -> tuple[PlannedFault, ...]:
        with self._blaming():
            return self._fixed or self._placement.faults(seed)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except MistakeError as error:
            at_point = f" (with {self.point.label()})" if self.point.typed else ""
            raise MistakeError(f"{error}{at_point}", *self._where, *error.location) from None


def _parts(point: Point) -> tuple[Workload, Transport]:
    campaign, own = point.campaign, next(iter(point.campaign.scenarios), None)
    return _over(campaign.workload, own.workload if own else None), _over(
        campaign.transport, own.transport if own else None
    )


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


def _on_hosts(workload: Workload, scope: Scope, where: Location) -> Workload:
    """With the lab's own names for its nodes."""
    topology = scope.topology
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
