"""Splits the fabric."""

from collections import Counter
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from ibtestbed.fabric.region import hops_from
from ibtestbed.faults.base import Ends, Ground
from ibtestbed.faults.links import LinkDown
from ibtestbed.schema import MistakeError


class Partition(LinkDown):
    """Cuts the cables that join groups of hosts, so that each group reaches only itself.

    A switch goes with the group that names it, else with the one that has most hosts on it, else with the nearest.
    """

    takes_as_target: ClassVar = "none"
    signature: ClassVar = "as `link_down`; the subnet manager sees only its own side"

    groups: Annotated[
        tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...],
        Field(min_length=2, description="lists of hosts or switches, as `[[node1, node2], [node3, node4]]`"),
    ]

    @model_validator(mode="before")
    @classmethod
    def _is_named_by_its_groups(cls, data: Any) -> Any:
        if data.get("target") is not None:
            raise MistakeError("a partition has 'groups', and no 'target'", "target")
        groups = data.get("groups") if isinstance(data.get("groups"), list) else []
        names = (" ".join(map(str, group)) for group in groups if isinstance(group, list))
        return data | {"target": " | ".join(names)}

    def parameters(self) -> dict[str, Any]:
        return {"groups": [list(group) for group in self.groups]}

    def wording(self) -> str:
        return ""

    def options(self, ground: Ground) -> list[Ends]:
        topology = ground.topology
        if not topology.cables:
            raise self.no_rights(ground.scope.powerless)
        sides, hosts = self._sides(ground)
        cut = {c for c in topology.cables if topology.is_trunk(c) and sides.get(c.a.node) != sides.get(c.b.node)}
        homes = {host: topology.cable_at[topology.job_port(host)] for host in hosts}
        cut |= {cable for host, cable in homes.items() if sides.get(cable.a.node) != hosts[host]}
        for side in set(hosts.values()):
            first, *others = (host for host in hosts if hosts[host] == side)
            near = hops_from(topology, homes[first].a.node, cut)
            for other in others:
                if not cut.isdisjoint([homes[first], homes[other]]) or homes[other].a.node not in near:
                    raise ValueError(f"no set of cables parts these groups and leaves {first} joined to {other}")
        if not cut:
            raise ValueError("no cable joins these groups")
        return [tuple(cable.a for cable in sorted(cut))]

    def _sides(self, ground: Ground) -> tuple[dict[str, int], dict[str, int]]:
        """The group of each switch, and of each host that is named."""
        topology, switches = ground.topology, {node.name for node in ground.topology.switches}
        named = [(n if n in switches else ground.host(n), side) for side, ns in enumerate(self.groups) for n in ns]
        if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
            raise ValueError(f"{twice[0]!r} is in the groups twice")
        hosts = {name: side for name, side in named if name not in switches}
        if dark := [host for host in hosts if topology.job_port(host) not in topology.cable_at]:
            raise ValueError(f"{dark[0]!r} has no cable with a link")
        votes = Counter((topology.peer(topology.job_port(host)).node, side) for host, side in hosts.items())
        ranked = sorted(votes, key=lambda vote: (votes[vote], len(self.groups[vote[1]]), -vote[1]))
        sides = {switch: side for switch, side in ranked if switch in switches}
        sides |= {name: side for name, side in named if name in switches}
        claims = [(n, side, far) for near, side in sides.items() for far, n in hops_from(topology, near, ()).items()]
        return {far: side for _, side, far in sorted(claims, reverse=True)}, hosts
