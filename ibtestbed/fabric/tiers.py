"""Arranges a fabric in rows, to be drawn."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from ibtestbed.fabric.topology import Topology, in_order


def tiers(topology: Topology, bottom: Iterable[str] | None = None) -> list[list[str]]:
    """From the bottom, each other node a tier up for each cable. Each is near those that it has cables to."""
    rows = [sorted(_hosts(topology) if bottom is None else set(bottom), key=in_order)]
    placed = set(rows[0])
    while above := {topology.peer(port).node for name in rows[-1] for port in topology.ports_of(name)} - placed:
        rows.append(sorted(above, key=in_order))
        placed |= above
    if apart := set(topology.by_name) - placed:
        rows.append(sorted(apart, key=in_order))
    if len(rows) > 1:
        columns = {name: column for column, name in enumerate(rows[1])}
        rows[0].sort(
            key=lambda name: min(
                (columns.get(topology.peer(p).node, 0) for p in topology.ports_of(name)[:1]), default=0
            )
        )
    return [row for row in rows if row]


def _hosts(topology: Topology) -> set[str]:
    """The adapters on leaves. A switch with far fewer than the others is a spine with a manager on it."""
    adapters = {node.name for node in topology.adapters}
    homes = {(cable.a.node, cable.b.node) for cable in topology.cables if not topology.is_trunk(cable)}
    counts = Counter(switch for switch, adapter in homes if not topology.by_name[adapter].is_in_a_switch)
    least = fmean(counts.values()) / 2 if counts else 0
    return {adapter for switch, adapter in homes if counts[switch] > least} | adapters - {
        adapter for _, adapter in homes
    }
