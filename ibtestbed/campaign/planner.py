"""Checks a campaign against its fabric, and lays out its trials."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ibtestbed.campaign.jobs import make_job, parts
from ibtestbed.campaign.model import Campaign
from ibtestbed.campaign.placement import Placement
from ibtestbed.campaign.plan import BASELINE, Plan, PlannedFault, Trial, title
from ibtestbed.campaign.sweeps import Point
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.region import region
from ibtestbed.fabric.scope import Scope
from ibtestbed.faults.base import Ground
from ibtestbed.faults.timing import MAX_FAULTS
from ibtestbed.schema import Location, MistakeError

MAX_TRIALS = 10_000
_MAX_ALL_FAULTS = 50_000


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
    trials = len({repr(parts(point.campaign)) for point in chosen}) + sum(point.number is not None for point in chosen)
    if trials * campaign.repeats > MAX_TRIALS or faults > _MAX_ALL_FAULTS:
        message = f"the campaign has more than {MAX_TRIALS:,} trials or {_MAX_ALL_FAULTS:,} faults; lower 'repeats'"
        raise MistakeError(message, "repeats")
    return chosen


def make_plan(campaign: Campaign, points: Sequence[Point], scope: Scope, home: str) -> Plan:
    """Each repeat runs every point, each after its own baseline, so that drift touches all alike."""
    settings = [_Setting(point, scope, home) for point in points]
    trials: list[Trial] = []

    def add(name: str, repeat: int, setting: _Setting, baseline: Trial | None, taken: Sequence[str] = ()) -> Trial:
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "scenario"
        own_id, seed = f"{len(trials) + 1:03d}-{slug}-r{repeat}", campaign.seed + repeat - 1
        fault_seed = int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:4])
        faults = setting.faults(fault_seed) if baseline else ()
        params, label = setting.point.params(not baseline), setting.point.label(not baseline)
        if label in taken:  # Unlike baselines must not share a row of the report.
            own = setting.point
            label = f"for {title(own.campaign.scenarios[0].name, own.label())}"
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
                baselines[key] = add(BASELINE, repeat, setting, None, [each.point for each in baselines.values()])
            for scenario in setting.point.campaign.scenarios:
                add(scenario.name, repeat, setting, baselines[key])
    scenarios = [scenario for point in points for scenario in point.campaign.scenarios]
    expectations = {scenario.name: scenario.expect.expectations() for scenario in scenarios if scenario.expect}
    hit = {cable for trial in trials for fault in trial.faults for cable in fault.cables}
    cost = {key: value for key, value in campaign.cost or () if value is not None}
    return Plan(campaign.name, region(scope.topology, hit), tuple(trials), expectations, cost)


class _Setting:
    """A point on a lab."""

    def __init__(self, point: Point, scope: Scope, home: str) -> None:
        self.point = point
        self._where: Location = () if point.number is None else ("scenarios", point.number)
        scenario = next(iter(point.campaign.scenarios), None)
        workload, transport, protection = parts(point.campaign)
        try:
            self.job = make_job(workload, transport, protection, scope, home)
        except MistakeError as error:
            own = getattr(scenario, str(error.location[0]), None)
            is_own = own is not None and set(error.location[1:2]) <= own.model_fields_set
            raise self._mistake(error, self._where if is_own else ()) from None
        entries = scenario.faults if scenario else ()
        with self._blaming():
            for number, (fault, *_) in enumerate(entries):
                if self.job.steps and (fault.at_step or 0) >= self.job.steps:
                    raise MistakeError(f"the job ends at {self.job.unit} {self.job.steps}", "faults", number, "at_step")
                if fault.kind == "silent_corruption" and not workload.takes_flips:
                    message = "silent_corruption acts inside a built-in workload, and cannot reach your own program"
                    raise MistakeError(message, "faults", number, "kind")
            ground = Ground(scope, self.job.nodes, self.job.path, has_failover=self.job.has_routed_failover)
            self._placement = Placement(entries, ground)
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
            raise self._mistake(error, self._where) from None

    def _mistake(self, error: MistakeError, where: Location) -> MistakeError:
        at_point = f" (with {self.point.label()})" if self.point.typed else ""
        return MistakeError(f"{error}{at_point}", *where, *error.location)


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
