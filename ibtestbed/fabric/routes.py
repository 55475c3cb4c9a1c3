"""Ways across a fabric: by its forwarding tables, and by directed route."""

from collections import deque
from collections.abc import Collection, Mapping

from ibtestbed.fabric.topology import Cable, Port, Topology


def trace(topology: Topology, tables: Mapping[str, Mapping[int, int]], source: Port, lid: int) -> list[Port] | None:
    """The ports that a packet leaves by on its way to an adapter's LID; None if the tables lose it."""
    path = [source]
    while topology.is_switch(node := topology.peer(path[-1]).node):
        port = Port(node, tables.get(node, {}).get(lid, 0))
        if port not in topology.cable_at or port in path:
            return None
        path.append(port)
    return path


def directed_routes(topology: Topology, host: str, cut: Collection[Cable]) -> dict[str, tuple[int, ...]]:
    """The shortest directed route from a host's first port to itself and to each switch, avoiding cut cables."""
    routes: dict[str, tuple[int, ...]] = {host: (0,)}
    queue = deque([Port(host, 1)])
    while queue:
        port = queue.popleft()
        far = topology.peer(port).node
        if topology.cable_at[port] not in cut and far not in routes and topology.is_switch(far):
            routes[far] = (*routes[port.node], port.number)
            queue.extend(topology.ports_of(far))
    return routes
