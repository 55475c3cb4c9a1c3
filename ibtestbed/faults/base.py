"""What every fault kind has."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ibtestbed.errors import LabError, unknown
from ibtestbed.fabric import targets
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults.timing import Timing
from ibtestbed.faults.ways import Way

Ends = tuple[Port, ...]  # Of the cables that a fault hits, each on the target's side.


@dataclass(frozen=True)
class Site:
    """One port that a fault acts on.

    Stages are injected from the highest down, and reverted from 0 up.
    """

    port: Port
    stage: int = 0
    route: tuple[int, ...] = ()  # A directed route from the injecting host, for commands that travel in-band.
    via: Port | None = None  # The host's port that the route starts at.
    host: str = ""  # Where its commands run.
    details: dict[str, Any] = field(default_factory=dict)  # What else the playbook needs.


@dataclass(frozen=True)
class Ground:
    """Where a fault is to happen, and what else may be going on."""

    scope: Scope
    nodes: tuple[str, ...]  # The job's.
    path: str
    also_cut: frozenset[Cable] = frozenset()
    pins: Mapping[Cable, Site] = field(default_factory=dict)  # Where a cable that faults share must be acted on.
    absent: frozenset[str] = frozenset()  # Hosts that lose their power in the trial.
    has_failover: bool = False
    also_drained: frozenset[Cable] = frozenset()

    @property
    def topology(self) -> Topology:
        return self.scope.topology

    def host(self, name: str) -> str:
        if (host := self.scope.rename(name)) not in self.topology.operators:
            raise ValueError(unknown("host", name, [*self.topology.operators, *self.scope.aliases]))
        return host

    def equip(self, way: Way, host: str) -> str:
        """The program that the host has for the mechanism."""
        equipment = self.scope.equipment[host]
        if way.needs_root and not equipment.is_root:
            raise LabError(f"{host}: a fault by {way.name} needs root. Set ansible_become, or give --only.")
        found = [name for name in way.programs if name in equipment.programs]
        if way.programs and not found:
            raise LabError(f"{host}: a fault by {way.name} needs {' or '.join(way.programs)}, which is not installed.")
        return found[0] if found else ""


class Fault(Timing):
    """A kind is a subclass, and ``playbooks/faults/<kind>.yml``. Its docstring is its entry in the reference.

    Its methods raise ValueError for a fault that is refused, and LabError where only a host's rights are lacking.
    """

    ways: ClassVar[tuple[Way, ...]]  # The first that the lab has, and that reaches the job, is used.
    signature: ClassVar[str]  # What the fabric shows of it.
    takes_as_target: ClassVar[str] = "any"
    instead: ClassVar[str] = ""  # The nearest kind that reaches verbs traffic.

    kind: str
    target: str

    def parameters(self) -> dict[str, Any]:
        """Those that are the kind's own, in seconds, shares and bits a second."""
        own = ((name, value) for name, value in self if name not in Fault.model_fields and value is not None)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in own}

    def names(self) -> set[str]:
        """All that may be a host's."""
        lists = [[self.target], getattr(self, "senders", None) or (), *getattr(self, "groups", ())]
        return {re.split("[:/]", name)[0] for names in lists for name in names}

    def wording(self) -> str:
        """The parameters that were given, with their units."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude=set(Fault.model_fields))
        return ", ".join(f"{name} {_words(value)}" for name, value in given.items())

    def way(self, ground: Ground) -> Way:
        capabilities = ground.scope.capabilities
        at_hand = [way for way in self.ways if way.name in capabilities]
        if not at_hand:
            raise ValueError(f"this lab cannot produce {self.kind!r}; --only runs the other scenarios")
        if fit := [way for way in at_hand if ground.path in way.paths]:
            return fit[0]
        raise self.bypassed(f"use {self.instead}")

    def bypassed(self, advice: str) -> ValueError:
        return ValueError(
            f"{self.kind} by netem would miss this job, since verbs traffic bypasses the kernel. "
            f"For the nearest fault that reaches it, {advice}"
        )

    def options(self, ground: Ground) -> list[Ends]:
        """The sets of cables that it may turn out to hit."""
        if ground.scope.powerless and not ground.topology.cables:
            raise self.no_rights(ground.scope.powerless)
        return targets.candidates(ground.topology, ground.scope.rename(self.target))

    @abstractmethod
    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        """Where it acts, so that it can be undone whatever else is going on."""

    @property
    def flap_s(self) -> tuple[float, float] | None:
        """How long it is in place and how long lifted, by turns."""
        return None

    @property
    def needs_relay(self) -> bool:
        """On the twin."""
        return False

    def no_rights(self, reasons: Mapping[str, str]) -> LabError:
        lines = "".join(f"\n  {host}: {reason}" for host, reason in sorted(reasons.items()))
        return LabError(f"{self.kind} on {self.target} needs the InfiniBand management tools.{lines}")


def _words(value: object) -> str:
    return " ".join(map(_words, value)) if isinstance(value, list) else str(value)
