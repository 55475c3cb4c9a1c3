from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from ibtestbed.fabric.routes import Route, directed_routes
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults.base import Fault, Site


class LinkDown(Fault):
    """Disables one end of each cable, and enables it again."""

    needs: ClassVar[str] = "ports"
    cuts: ClassVar[bool] = True

    def sites(
        self,
        topology: Topology,
        host: str,
        cables: Sequence[Cable],
        also_cut: Collection[Cable],
        may_change: Callable[[Port], bool],
    ) -> list[Site] | None:
        # The undo travels over the fabric itself, so it is planned first: from the fabric at its most
        # broken, each stage restores the cables that have an end within reach.
        own = {port: Route(port, (0,)) for port in topology.senders(host)}
        sites: list[Site] = []
        down = list(cables)
        while down:
            routes = directed_routes(topology, host, {*down, *also_cut})
            stage = sites[-1].stage + 1 if sites else 0
            ways = {
                end: way for c in down for end in c if may_change(end) and (way := own.get(end, routes.get(end.node)))
            }
            nearest = [min(filter(ways.get, c), key=lambda end: len(ways[end].hops), default=None) for c in down]
            if not any(nearest):
                return None
            sites += [Site(end, stage, ways[end].hops, ways[end].via, host) for end in nearest if end]
            down = [cable for cable, end in zip(down, nearest, strict=True) if not end]
        return sites
