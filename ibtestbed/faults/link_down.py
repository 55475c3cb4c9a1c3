from collections.abc import Collection, Sequence
from typing import ClassVar

from ibtestbed.fabric.routes import directed_routes
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults.base import Fault, Site


def _nearest_end(cable: Cable, host: str, routes: dict[str, tuple[int, ...]]) -> Port | None:
    """Of the host's own ports, only the one that it sends from can be changed."""
    ends = [end for end in cable if end.node in routes and (end.node != host or end.number == 1)]
    return min(ends, key=lambda end: len(routes[end.node]), default=None)


class LinkDown(Fault):
    """Disables one end of each cable, and enables it again."""

    needs: ClassVar[str] = "ports"
    cuts: ClassVar[bool] = True

    def sites(
        self, topology: Topology, host: str, cables: Sequence[Cable], also_cut: Collection[Cable]
    ) -> list[Site] | None:
        # The undo travels over the fabric itself, so it is planned first: from the fabric at its most
        # broken, each stage restores the cables that have an end within reach.
        sites: list[Site] = []
        down = list(cables)
        while down:
            routes = directed_routes(topology, host, {*down, *also_cut})
            stage = sites[-1].stage + 1 if sites else 0
            reachable = [_nearest_end(cable, host, routes) for cable in down]
            if not any(reachable):
                return None
            sites += [Site(end, stage, routes[end.node]) for end in reachable if end]
            down = [cable for cable, end in zip(down, reachable, strict=True) if not end]
        return sites
