"""Finds the hosts in a saved listing, and chooses those that a campaign uses."""

from collections.abc import Iterable
from dataclasses import replace

from ibtestbed.fabric.region import hops_from
from ibtestbed.fabric.topology import SIMULATED, Port, Topology, in_order

DEFAULT_HOSTS = 4
_MOST_NODES, _MOST_SWITCHES = 2500, 200


def for_the_twin(listed: Topology, name: str) -> Topology:
    """Two of its hosts are the subnet managers. Raises ValueError for a fabric that the twin cannot be."""
    _require_one_subnet(listed)
    rails: dict[str, list[Port]] = {}
    for node in sorted(listed.adapters, key=lambda node: in_order(node.name)):
        if not node.is_in_a_switch:
            rails.setdefault(node.name.partition("/")[0], []).extend(listed.ports_of(node.name))
    job_ports = {host: own for host, ports in rails.items() for own in reversed(ports) if own.number == 1}
    if len(job_ports) < 2:
        raise ValueError("a twin needs two hosts with a cable in an adapter's port 1, and it lists fewer")
    hosts, own_nodes = list(job_ports), {port.node for port in job_ports.values()}
    # ibsim gives an adapter's ports the GUIDs after its own, which may be another adapter's.
    nodes, taken = [], {switch.guid for switch in listed.switches}
    for node in listed.nodes:
        guid = node.guid
        while node.kind == "adapter" and (guid <= 0 or not taken.isdisjoint(range(guid, guid + node.port_count + 1))):
            guid = (guid + (1 << 48)) % (1 << 63)
        taken.update(range(guid, guid + node.port_count + 1) if node.kind == "adapter" else ())
        nodes.append(replace(node, guid=guid, port_guids={}, device=SIMULATED if node.name in own_nodes else None))
    return replace(
        listed,
        name=name,
        nodes=tuple(nodes),
        compute=tuple(hosts),
        subnet_managers=tuple(hosts[:-3:-1] if listed.switches else hosts[:1]),
        host_ports={host: tuple(dict.fromkeys([port, *rails[host]])) for host, port in job_ports.items()},
        job_ports=job_ports,
    )


def _require_one_subnet(listed: Topology) -> None:
    if len(listed.nodes) > _MOST_NODES or len(listed.switches) > _MOST_SWITCHES:
        raise ValueError(f"a twin may have {_MOST_NODES:,} nodes at most, and {_MOST_SWITCHES} switches")
    if not listed.switches:
        if len(listed.cables) > 1:
            raise ValueError("it lists several subnets, since each cable between two adapters is one; a twin has one")
        return
    joined = hops_from(listed, listed.switches[0].name, ())
    if apart := [cable for cable in listed.cables if cable.a.node not in joined]:
        raise ValueError(f"it lists several subnets, and a twin has one: {apart[0]} is apart from the rest")


def narrowed(topology: Topology, named: Iterable[str], with_first: bool) -> Topology:
    """Of a large fabric's hosts, only those that are named are for jobs; and the first few, if that is asked for."""
    if len(topology.compute) <= DEFAULT_HOSTS:
        return topology
    wanted = {*named, *topology.compute[: DEFAULT_HOSTS * with_first]}
    return replace(topology, compute=tuple(host for host in topology.compute if host in wanted))


def aliases(topology: Topology) -> dict[str, str]:
    """So that a campaign for ``leaf-spine`` runs as it is, unless one of its names means something else here."""
    names = {f"node{number}": host for number, host in enumerate(topology.compute, 1)}
    taken = {*topology.operators, *(node.name.partition("/")[0] for node in topology.nodes)}
    return names if taken.isdisjoint(names) else {}
