"""Competing traffic."""

import itertools
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ibtestbed.fabric.region import hops_from
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults import ways
from ibtestbed.faults.base import Ends, Fault, Ground, Site
from ibtestbed.schema import MistakeError
from ibtestbed.units import Share

_MOST_FLOWS = 64


class Congestion(Fault):
    """Has other hosts send to the target, for real.

    For a cable between switches, hosts send to each other across it. The subnet manager chooses among equal paths, so
    the cables beside it are loaded too. On a cluster, every cable on a shortest path from a sender must be allowed.
    """

    ways: ClassVar = (ways.FLOOD, ways.PERFTEST)
    takes_as_target: ClassVar = "a host, or one cable"
    signature: ClassVar = "the cable runs at its full rate, and `PortXmitWait` rises at the ports that feed it; no loss"

    senders: Annotated[
        Annotated[tuple[str, ...], Field(min_length=1)] | None,
        Field(description="hosts; by default, every other compute node"),
    ] = None
    load: Annotated[
        Share | None, Field(description="the share of its link that each offers; by default 100%, or 50% for bursts")
    ] = None
    pattern: Annotated[
        Literal["incast", "bursts"], Field(description="`incast` is steady; `bursts` sends each second's load at once")
    ] = "incast"

    def parameters(self) -> dict[str, Any]:
        return {"load": 1.0 if self.pattern == "incast" else 0.5} | super().parameters()

    def options(self, ground: Ground) -> list[Ends]:
        options, host = super().options(ground), ground.scope.rename(self.target)
        if host in ground.topology.operators and ground.topology.job_port(host) in options[0]:
            return [(ground.topology.job_port(host),)]
        if len(options[0]) > 1:
            raise ValueError(f"{self.target!r} has several cables; congestion takes a host, or one cable")
        return options

    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        way, outlets = self.way(ground), ground.scope.outlets
        flows = self._flows(ground, ends[0])
        if not 0 < len(flows) <= _MOST_FLOWS:
            problem = f"needs more than {_MOST_FLOWS} flows" if flows else "is on no sender's way"
            raise MistakeError(f"{self.target!r} {problem}; name other 'senders'", "senders")
        for sender, receiver in flows if ground.scope.ports is not None else ():
            _require_allowed(ground.scope, sender, receiver)
        shares = Counter(sender for sender, _ in flows)
        sites = []
        for number, (sender, receiver) in enumerate(flows):
            far = outlets[receiver]
            rate_bps = round(self.parameters()["load"] * outlets[sender].rate_bps / shares[sender])
            address = far.address if way is ways.FLOOD else ground.scope.equipment[far.host].address
            for port, to in [(receiver, ""), (sender, address)]:
                ground.equip(way, outlets[port].host)
                device, device_port, gid = outlets[port].verbs
                verbs = [f"--ib-dev={device}", f"--gid-index={gid}" if gid else f"--ib-port={device_port}"]
                details = {"flow": number, "to": to, "rate_bps": rate_bps, "verbs": verbs}
                sites.append(Site(port, host=outlets[port].host, details=details))
        return sites

    def _flows(self, ground: Ground, end: Port) -> list[tuple[Port, Port]]:
        topology = ground.topology
        cable = topology.cable_at[end]
        try:
            senders = dict.fromkeys(map(ground.host, self.senders or topology.compute))
        except ValueError as error:
            raise MistakeError(str(error), "senders") from None
        if victim := ground.scope.own_end(cable, end):
            host = ground.scope.outlets[victim].host
            rail = topology.rails(host).index(victim)
            ports = (port for name in senders if name != host for port in topology.rails(name)[rail : rail + 1])
            return [(port, victim) for port in ports if port in topology.cable_at]
        if not topology.is_trunk(cable):
            raise ValueError(f"{cable} leads to a host that is not in the inventory, where nothing would receive")
        homes = {host: topology.job_port(host) for host in {*senders, *topology.compute}}
        switch = {host: topology.peer(port).node for host, port in homes.items() if port in topology.cable_at}
        hops = {name: hops_from(topology, name, ()) for name in set(switch.values())}

        def crosses(sender: str, receiver: str) -> bool:
            one, other = hops.get(switch.get(sender, ""), {}), hops.get(switch.get(receiver, ""), {})
            ways_across = [
                (a.node, b.node) for a, b in itertools.permutations(cable) if a.node in one and b.node in other
            ]
            return any(one[a] + 1 + other[b] == one[switch[receiver]] for a, b in ways_across)

        return [(homes[s], homes[r]) for s, r in itertools.product(senders, topology.compute) if crosses(s, r)]


def _require_allowed(scope: Scope, sender: Port, receiver: Port) -> None:
    """A full cable holds up everyone who uses it, so a flow touches every cable on its way."""
    flow = f"the traffic from {scope.outlets[sender].host} to {scope.outlets[receiver].host}"
    barred = [c for c in _cables_between(scope.topology, sender, receiver) if not any(map(scope.may_change, c))]
    if denied := [cable for cable in barred if cable in scope.denied]:
        raise MistakeError(f"{flow} may cross {denied[0]}, which is in ibtestbed_deny; name other 'senders'", "senders")
    if barred:
        raise MistakeError(
            f"{flow} may cross {barred[0]}, which the inventory does not allow; name 'senders' on the target's own "
            "switch, or add the switches between them to ibtestbed_allow",
            "senders",
        )


def _cables_between(topology: Topology, one: Port, other: Port) -> list[Cable]:
    """The two ports' own cables, and the trunks of every shortest path between them."""
    cables = [topology.cable_at[one], topology.cable_at[other]]
    start, end = topology.peer(one).node, topology.peer(other).node
    if start == end or not topology.is_switch(start) or end not in (near := hops_from(topology, start, ())):
        return cables
    far = hops_from(topology, end, ())
    for cable in filter(topology.is_trunk, topology.cables):
        ways_across = itertools.permutations(port.node for port in cable)
        if cable.a.node in near and any(near[a] + 1 + far[b] == near[end] for a, b in ways_across):
            cables.append(cable)
    return cables
