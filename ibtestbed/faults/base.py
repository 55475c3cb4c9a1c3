"""What every fault kind has."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pydantic import field_validator

from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.schema import Section
from ibtestbed.units import Seconds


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


class Fault(Section):
    """A kind is a subclass, and ``playbooks/faults/<kind>.yml``."""

    needs: ClassVar[str]  # A capability of the lab.
    cuts: ClassVar[bool] = False  # Whether management packets cannot cross its cables.

    kind: str
    target: str
    at: Seconds
    duration: Seconds

    @field_validator("duration")
    @classmethod
    def _lasts(cls, duration: float) -> float:
        if not duration:
            raise ValueError("a duration must be more than 0s")
        return duration

    def parameters(self) -> dict[str, float]:
        """Those that are the kind's own."""
        return {name: value for name, value in self if name not in Fault.model_fields}

    @abstractmethod
    def sites(
        self,
        topology: Topology,
        host: str,
        cables: Sequence[Cable],
        also_cut: Collection[Cable],
        may_change: Callable[[Port], bool],
    ) -> list[Site] | None:
        """Where ``host`` acts to hit the cables. None if it could not undo that while ``also_cut`` are down."""
