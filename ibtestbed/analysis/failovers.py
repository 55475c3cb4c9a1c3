"""What a job's failover did."""

from collections.abc import Sequence

from ibtestbed.fabric.topology import Port
from ibtestbed.store.records import PathChanged

_ONE_EVENT_S = 0.5  # Each host tells of a failure by itself.


class Failovers:
    def __init__(self, changes: Sequence[PathChanged], origin: float, end_s: float) -> None:
        self._changes = sorted(((each.t - origin, each) for each in changes), key=lambda pair: pair[0])
        self._end_s = end_s

    @property
    def count(self) -> int:
        """Of the failures that moved traffic to another path, unless that was seen to be dead a moment later."""
        failures = [(at_s, each) for at_s, each in self._during() if each.reason == "failure"]
        lost = [at_s for at_s, each in failures if not each.path]
        times = [at_s for at_s, _ in failures if all(abs(other - at_s) > _ONE_EVENT_S for other in lost)]
        return sum(later - earlier > _ONE_EVENT_S for earlier, later in zip([-1e9, *times], times, strict=False))

    def without_path(self) -> dict[str, float]:
        """For how long each node had no path to one of the others. A node that reached none speaks for its peers."""
        began: dict[tuple[str, str], float] = {}
        lost: dict[tuple[str, str], float] = {}
        for at_s, each in self._during():
            if (pair := (each.node, each.peer)) in began:
                lost[pair] = lost.get(pair, 0.0) + at_s - began.pop(pair)
            if not each.path:
                began[pair] = at_s
        for pair, at_s in began.items():
            lost[pair] = lost.get(pair, 0.0) + self._end_s - at_s
        peers = {node: sum(own == node for own, _ in lost) for node, _ in lost}
        worst = [node for node, count in sorted(peers.items()) if count == max(peers.values())]
        return {node: max(time_s for (own, _), time_s in lost.items() if own == node) for node in worst}

    def ports(self, node: str, peer: str, at_s: float) -> tuple[Port, Port] | None:
        """By which the node then sent to its peer, if it had moved."""
        own = (each for t, each in reversed(self._changes) if t <= at_s and (each.node, each.peer) == (node, peer))
        return next((each.ports for each in own), None)

    def _during(self) -> list[tuple[float, PathChanged]]:
        return [(at_s, each) for at_s, each in self._changes if at_s <= self._end_s]
