"""Faults that lose, corrupt, delay or crowd a cable's packets while its link stays up."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ibtestbed.fabric.routes import hops_from
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults.base import Ends, Fault, PlanningContext, Site
from ibtestbed.faults.harm import Harm
from ibtestbed.faults.mechanisms import FLOOD, MODEL, NETEM, PERFTEST, PTER, PTER_PACKETS, TAP, WIRE
from ibtestbed.schema import MistakeError
from ibtestbed.units import Bandwidth, Seconds, Share, show_bandwidth

_MOST_FLOWS, _MOST_MODELLED_FLOWS, _MOST_PAIRS = 64, 20_000, 300_000
_PACKET_BITS = 8 * 4096
_OPPOSITE = {"in": "out", "out": "in", "both": "both"}
_ONLY_SENT = "give `direction: out` and a host as the target, for the adapter's PTER register"

Direction = Annotated[
    Literal["both", "in", "out"],
    Field(description="`both`, or only what goes `in` to the target or `out` of it"),
]
Rate = Annotated[Share, Field(description="the share of packets, in each direction")]


class PacketFault(Fault):
    """A fault in a cable's packets. Off the twin it acts at a host, so it reaches only the hosts' own cables."""

    def options(self, context: PlanningContext) -> list[Ends]:
        options, mechanism = super().options(context), self.mechanism(context)
        if mechanism in (WIRE, MODEL):
            return options
        host_ends = {}
        for end in itertools.chain(*options):
            if not (own := self._own_end(context, end)):
                raise ValueError(
                    f"here {self.kind} is made by {mechanism.name} on a host, and "
                    f"{context.topology.cable_at[end]} has none of the inventory's hosts on it"
                )
            host_ends[end] = context.scope.host_ports[own]
        if mechanism is NETEM:  # A port with no IPoIB interface carries nothing that netem could reach.
            options = [tuple(end for end in ends if host_ends[end].interface) for ends in options]
            if not all(options):
                raise ValueError(f"{self.target!r} has no IPoIB interface with an address")
        return options

    def sites(self, context: PlanningContext, ends: Ends) -> list[Site]:
        mechanism, sites = self.mechanism(context), []
        for end in ends:
            own, direction = self._own_end(context, end), getattr(self, "direction", "both")
            if own is None:
                details = self._details(context, end, direction)
                sites.append(Site(end, host=context.topology.operators[0], details=details))
                continue
            host = context.scope.host_ports[own].host
            details = self._details(context, own, direction if own == end else _OPPOSITE[direction])
            sites.append(Site(own, host=host, details=details | {"program": context.equip(mechanism, host)}))
        return sites

    def _own_end(self, context: PlanningContext, end: Port) -> Port | None:
        return context.scope.own_end(context.topology.cable_at[end], end)

    def _details(self, context: PlanningContext, port: Port, direction: str) -> dict[str, Any]:
        """What the playbook needs at one site. `direction` is as that site's port sees it."""
        return {"direction": direction}


class LossFault(PacketFault):
    """A fault by which the share `rate` of a cable's packets never arrives."""

    strengths: ClassVar = ("rate",)
    counted_as: ClassVar[tuple[str, ...]] = ("port_rcv_errors",)

    @classmethod
    def harm(cls, parameters: Mapping[str, Any]) -> Harm:
        burst, direction = parameters.get("burst", 1), parameters["direction"]
        return Harm(loss=parameters["rate"], burst=burst, direction=direction, counted_as=cls.counted_as)

    @classmethod
    def is_outage(cls, parameters: Mapping[str, Any]) -> bool:
        return bool(parameters["rate"] == 1)

    @property
    def needs_relay(self) -> bool:
        return getattr(self, "burst", 1) > 1


def _for_pter(ber: float, key: str) -> dict[str, int]:
    """A bit error rate as the PTER register takes it, with a mantissa of four bits."""
    if not 0 < ber < 1:
        raise MistakeError("PTER takes only a rate between 0 and 1", key)
    exponent = math.floor(math.log10(15.499 / ber))
    return {"mantissa": round(ber * 10**exponent), "exponent": exponent}


class PacketLoss(LossFault):
    """Loses a random share of the packets."""

    mechanisms: ClassVar = (WIRE, NETEM, TAP, PTER, MODEL)
    signature: ClassVar = "`PortRcvErrors` rises by each lost packet, at the port that it was going to"
    diagnoses: ClassVar = frozenset({"bit_errors"})

    rate: Rate
    burst: Annotated[float, Field(ge=1, le=10_000, description="the mean number that are lost in a row")] = 1
    direction: Direction = "both"

    def _details(self, context: PlanningContext, port: Port, direction: str) -> dict[str, Any]:
        if self.mechanism(context) is not PTER:
            return {"direction": direction}
        if self.rate == 1:
            raise self.bypassed("use link_down")
        if direction != "out" or self.burst > 1:
            raise self.bypassed(f"leave out `burst`, and {_ONLY_SENT}")
        return _for_pter(-math.expm1(math.log1p(-self.rate) / _PACKET_BITS), "rate")


class Blackhole(LossFault):
    """Drops packets in silence. The subnet manager sees nothing, so it routes nothing around it."""

    mechanisms: ClassVar = (WIRE, NETEM, TAP, MODEL)
    counted_as: ClassVar = ()
    instead: ClassVar = "link_down, or packet_loss with `direction: out`"
    signature: ClassVar = "no error counter moves; the far end receives fewer packets than were sent"
    diagnoses: ClassVar = frozenset({"blackhole"})

    rate: Rate = 1.0
    burst: Annotated[float, Field(ge=1, le=10_000, description="the mean number that are dropped in a row")] = 1
    direction: Direction = "both"


class Corruption(LossFault):
    """Corrupts packets. The checksum catches each one, so it is discarded and sent again."""

    mechanisms: ClassVar = (WIRE, NETEM, TAP, PTER_PACKETS, MODEL)
    signature: ClassVar = "as `packet_loss`"
    diagnoses: ClassVar = frozenset({"bit_errors"})

    rate: Rate
    direction: Direction = "both"

    def _details(self, context: PlanningContext, port: Port, direction: str) -> dict[str, Any]:
        if self.mechanism(context) is PTER_PACKETS and direction != "out":
            raise self.bypassed(_ONLY_SENT)
        return {"direction": direction}


class BitErrors(PacketFault):
    """Flips bits at random, so that a long packet is likelier to be lost than a short one."""

    mechanisms: ClassVar = (WIRE, TAP, PTER, MODEL)
    signature: ClassVar = "`SymbolErrorCounter` and `PortRcvErrors` rise at the receiving port"
    diagnoses: ClassVar = frozenset({"bit_errors"})
    strengths: ClassVar = ("ber",)

    ber: Annotated[
        float,
        Field(
            ge=0, le=0.5, description="the share of bits, after error correction; `1e-6` corrupts 3% of full packets"
        ),
    ]

    @classmethod
    def harm(cls, parameters: Mapping[str, Any]) -> Harm:
        return Harm(bit_error_rate=parameters["ber"], counted_as=("port_rcv_errors", "symbol_error_counter"))

    def _details(self, context: PlanningContext, port: Port, direction: str) -> dict[str, Any]:
        return _for_pter(self.ber, "ber") if self.mechanism(context) is PTER else {"direction": direction}


class LatencyFault(PacketFault):
    """Delays packets. They stay in order, so a packet also waits for the one before it."""

    mechanisms: ClassVar = (WIRE, NETEM, TAP, MODEL)
    instead: ClassVar = "congestion"
    signature: ClassVar = "none but a lower data rate"
    diagnoses: ClassVar = frozenset({"slow_path"})
    strengths: ClassVar = ("delay", "jitter")

    delay: Annotated[Seconds, Field(le=10, description="in each direction; at most 10 s")]
    jitter: Annotated[Seconds, Field(le=2, description="the standard deviation; for `uniform`, half the range")] = 0.0
    distribution: Annotated[
        Literal["uniform", "normal", "pareto"], Field(description="`uniform`, `normal` or `pareto`")
    ] = "normal"
    direction: Direction = "both"

    @classmethod
    def harm(cls, parameters: Mapping[str, Any]) -> Harm:
        """Packets stay in order, so jitter holds them back by about its own size."""
        return Harm(delay_s=parameters["delay"] + parameters["jitter"], direction=parameters["direction"])

    @property
    def needs_relay(self) -> bool:
        return True


class BandwidthLimit(PacketFault):
    """Holds the cable to a lower rate. What is over it waits, and is not lost."""

    mechanisms: ClassVar = (WIRE, NETEM, TAP, MODEL)
    instead: ClassVar = "link_degrade"
    signature: ClassVar = (
        "the data rate falls while the ports' rate does not; `PortXmitWait` rises at those that feed it"
    )
    diagnoses: ClassVar = frozenset({"congestion", "slow_path"})

    rate: Annotated[Bandwidth, Field(description="as `5Mb/s`, or a share of the rate at which the lab runs the link")]
    direction: Direction = "both"

    @classmethod
    def harm(cls, parameters: Mapping[str, Any]) -> Harm:
        return Harm(limit=parameters["rate"], direction=parameters["direction"])

    def check_ramp(self, last: Fault, key: str) -> None:
        super().check_ramp(last, key)
        if (self.parameters()[key] <= 1) != (last.parameters()[key] <= 1):
            raise MistakeError("both ends of a ramp must be shares, or both rates", key)

    def _details(self, context: PlanningContext, port: Port, direction: str) -> dict[str, Any]:
        host_ports = context.scope.host_ports
        link_bps = (host_ports.get(port) or next(iter(host_ports.values()))).rate_bps
        if self.rate > link_bps:
            raise MistakeError(
                f"this link carries only {show_bandwidth(link_bps)}; a share, such as 10%, suits every lab", "rate"
            )
        return {"direction": direction, "rate_bps": max(1000, round(self.rate * (link_bps if self.rate <= 1 else 1)))}


class Congestion(Fault):
    """Has other hosts send to the target, for real.

    For a cable between switches, hosts send to each other across it. That loads their own cables too, which a job on
    those hosts will feel. The subnet manager chooses among equal paths, so the cables beside the target take some or
    all of the load. On a cluster, every cable on a shortest path from a sender must be allowed.
    """

    mechanisms: ClassVar = (FLOOD, PERFTEST, MODEL)
    takes_as_target: ClassVar = "a host, or one cable"
    signature: ClassVar = "the cable runs at its full rate, and `PortXmitWait` rises at the ports that feed it; no loss"
    diagnoses: ClassVar = frozenset({"congestion"})
    strengths: ClassVar = ("load",)
    is_confined_to_cables: ClassVar = False
    adds_traffic: ClassVar = True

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

    @classmethod
    def harm(cls, parameters: Mapping[str, Any]) -> Harm:
        """Bursts are taken at their mean."""
        return Harm(offered_load=parameters["load"])

    def parameters(self) -> dict[str, Any]:
        return {"load": 1.0 if self.pattern == "incast" else 0.5} | super().parameters()

    def options(self, context: PlanningContext) -> list[Ends]:
        options, host = super().options(context), context.scope.rename(self.target)
        if host in context.topology.operators and context.topology.job_port(host) in options[0]:
            return [(context.topology.job_port(host),)]
        if len(options[0]) > 1:
            raise ValueError(f"{self.target!r} has several cables; congestion takes a host, or one cable")
        return options

    def sites(self, context: PlanningContext, ends: Ends) -> list[Site]:
        mechanism, host_ports = self.mechanism(context), context.scope.host_ports
        flows = self._some_flows(context, ends[0], _MOST_FLOWS)
        for sender, receiver in flows if context.scope.ports is not None else ():
            _require_allowed(context.scope, sender, receiver)
        shares = Counter(sender for sender, _ in flows)
        sites = []
        for number, (sender, receiver) in enumerate(flows):
            far = host_ports[receiver]
            rate_bps = round(self.parameters()["load"] * host_ports[sender].rate_bps / shares[sender])
            address = far.address if mechanism is FLOOD else context.scope.facts[far.host].address
            for port, to in [(receiver, ""), (sender, address)]:
                context.equip(mechanism, host_ports[port].host)
                device, device_port, gid = host_ports[port].verbs
                verbs = [f"--ib-dev={device}", f"--gid-index={gid}" if gid else f"--ib-port={device_port}"]
                details = {"flow": number, "to": to, "rate_bps": rate_bps, "verbs": verbs}
                sites.append(Site(port, host=host_ports[port].host, details=details))
        return sites

    def modelled_sites(self, context: PlanningContext, ends: Ends) -> list[Site]:
        receivers: dict[Port, list[str]] = {}
        for sender, receiver in self._some_flows(context, ends[0], _MOST_MODELLED_FLOWS):
            receivers.setdefault(sender, []).append(str(receiver))
        senders = [Site(sender, details={"to": own}) for sender, own in receivers.items()]
        return senders + [Site(Port.parse(name)) for name in dict.fromkeys(itertools.chain(*receivers.values()))]

    def _some_flows(self, context: PlanningContext, end: Port, most: int) -> list[tuple[Port, Port]]:
        flows = self._flows(context, end)
        if not 0 < len(flows) <= most:
            problem = f"needs more than {most:,} flows" if flows else "is on no sender's way"
            raise MistakeError(f"{self.target!r} {problem}; name other 'senders'", "senders")
        return flows

    def _flows(self, context: PlanningContext, end: Port) -> list[tuple[Port, Port]]:
        """The sending and the receiving port of each flow that is to load the cable."""
        topology = context.topology
        cable = topology.cable_at[end]
        try:
            senders = dict.fromkeys(map(context.host, self.senders or topology.compute))
        except ValueError as error:
            raise MistakeError(str(error), "senders") from None
        if victim := context.scope.own_end(cable, end):
            host = context.scope.host_ports[victim].host
            rail = topology.rails(host).index(victim)
            ports = (port for name in senders if name != host for port in topology.rails(name)[rail : rail + 1])
            return [(port, victim) for port in ports if port in topology.cable_at]
        if not topology.is_trunk(cable):
            raise ValueError(f"{cable} leads to a host that is not in the inventory, where nothing would receive")
        if len(senders) * len(topology.compute) > _MOST_PAIRS:
            raise MistakeError(f"on so large a fabric, name the 'senders' that load {self.target!r}", "senders")
        homes = {host: topology.job_port(host) for host in {*senders, *topology.compute}}
        switch = {host: topology.peer(port).node for host, port in homes.items() if port in topology.cable_at}
        hops = {name: hops_from(topology, name, ()) for name in set(switch.values())}

        def crosses(sender: str, receiver: str) -> bool:
            one, other = hops.get(switch.get(sender, ""), {}), hops.get(switch.get(receiver, ""), {})
            crossings = [(a, b) for a, b in itertools.permutations(p.node for p in cable) if a in one and b in other]
            return any(one[a] + 1 + other[b] == one[switch[receiver]] for a, b in crossings)

        return [(homes[s], homes[r]) for s, r in itertools.product(senders, topology.compute) if crosses(s, r)]


def _require_allowed(scope: Scope, sender: Port, receiver: Port) -> None:
    """Refuse a flow that may cross a cable that is not allowed, since a full cable holds up all who use it."""
    flow = f"the traffic from {scope.host_ports[sender].host} to {scope.host_ports[receiver].host}"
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
        crossings = itertools.permutations(port.node for port in cable)
        if cable.a.node in near and any(near[a] + 1 + far[b] == near[end] for a, b in crossings):
            cables.append(cable)
    return cables
