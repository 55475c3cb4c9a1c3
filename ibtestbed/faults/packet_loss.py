from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults.base import Fault, Site
from ibtestbed.units import Share


class PacketLoss(Fault):
    """Loses a random share of the packets on each cable, in both directions. The link stays up."""

    needs: ClassVar[str] = "wire"

    rate: Share

    def sites(
        self,
        topology: Topology,
        host: str,
        cables: Sequence[Cable],
        also_cut: Collection[Cable],
        may_change: Callable[[Port], bool],
    ) -> list[Site] | None:
        return [Site(cable.a, host=host) for cable in cables]
