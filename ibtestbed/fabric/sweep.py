"""One look at a fabric's ports and subnet managers, whichever collector took it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ibtestbed.fabric.rates import gigabits
from ibtestbed.fabric.topology import Port, Topology

UNKNOWN = "Unknown"  # The state of a port that could not be reached.


@dataclass(slots=True)
class Reading:
    t: float
    state: str
    physical: str = ""
    rate: str = ""  # Such as 4xNDR, while it has a link.
    counters: dict[str, int] = field(default_factory=dict)  # Those that were read this time.
    saturated: tuple[str, ...] = ()
    tick_s: float | None = None  # Of PortXmitWait, before a twin's slowdown.
    is_unused: bool = False  # A host's port that has never had a link, beside one that works.

    @property
    def rate_gbps(self) -> float:
        return gigabits(self.rate)

    @property
    def is_up(self) -> bool:
        return self.state == "Active" and self.physical in ("LinkUp", "")


@dataclass(frozen=True)
class Sweep:
    t: float
    ports: dict[Port, Reading]
    # For each port that the question was sent from, the port GUID of the master, or None if none answered as one.
    masters: dict[Port, int | None] = field(default_factory=dict)


def unread(topology: Topology, ports: Sequence[Port], read: Mapping[Port, Reading], t: float) -> dict[Port, Reading]:
    """The ports that gave no answer. One whose far end has no link has none either."""
    readings = {}
    for port in ports if len(read) < len(ports) else ():
        if port not in read:
            far = read.get(topology.peer(port)) if port in topology.cable_at else None
            readings[port] = Reading(t, "Down" if far and far.physical != "LinkUp" else UNKNOWN)
    return readings
