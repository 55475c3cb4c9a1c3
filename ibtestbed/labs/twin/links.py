"""Link training: what a port's firmware does when ``ibportstate`` changes it.

ibsim records a disabled port, but leaves its link Active and sends no trap.
"""

import contextlib
from collections.abc import Callable

from ibtestbed.fabric.topology import Cable, Topology
from ibtestbed.labs.twin import layout, mad
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.simulator import Simulator
from ibtestbed.labs.twin.toollock import ToolLock


def _must_change(subnet: Subnet, cable: Cable) -> bool:
    ends = [subnet.ports[end] for end in cable]
    if ends[0].linked:
        return any(end.physical != "LinkUp" for end in ends)
    return all(end.physical != "Disabled" for end in ends)


class Links:
    def __init__(self, topology: Topology, simulator: Simulator, client: mad.Client, counters: Counters) -> None:
        self._topology = topology
        self._simulator = simulator
        self._client = client
        self._counters = counters
        self._tools = ToolLock(layout.PORT_LOCK)
        self._settled: Subnet | None = None

    def train(self, subnet: Subnet, follow: Callable[[Subnet], None]) -> bool:
        """Drop the links that cannot stay up, and raise those that can come up. True if any changed."""
        if subnet is self._settled:
            return False
        if not any(_must_change(subnet, cable) for cable in self._topology.cables):
            self._settled = subnet
            return False
        with self._tools.turn() as go:
            if not go:
                return False
            subnet = self._simulator.subnet()
            # Packets must stop before a port reads as Down.
            follow(subnet)
            for cable in self._topology.cables:
                if not _must_change(subnet, cable):
                    continue
                if subnet.ports[cable.a].linked:
                    # With no slot free in ibsim, the link is dropped on a later turn.
                    with contextlib.suppress(ConnectionRefusedError):
                        self._drop(subnet, cable)
                else:
                    self._simulator.relink(cable.a)
        return True

    def _drop(self, subnet: Subnet, cable: Cable) -> None:
        """``Unlink`` sends the traps but leaves both ends Polling, so a disabled end is disabled again."""
        disabled = [mad.within_reach(self._topology, end) for end in cable if subnet.ports[end].physical == "Disabled"]
        first, *others = disabled or [cable.a]
        with self._client.at(first.node):
            self._simulator.unlink(cable.a)
            if disabled:
                self._client.disable(first.number)
        for end in others:
            with self._client.at(end.node):
                self._client.disable(end.number)
        for end in cable:
            self._counters.add(end, "LinkDownedCounter")
