"""Faults that spoil a cable's packets while its link stays up."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ibtestbed.fabric.topology import Port
from ibtestbed.faults import ways
from ibtestbed.faults.base import Ends, Fault, Ground, Site
from ibtestbed.schema import MistakeError
from ibtestbed.units import Bandwidth, Seconds, Share, show_bandwidth

_PACKET_BITS = 8 * 4096
_OTHER_WAY = {"in": "out", "out": "in", "both": "both"}
_ONLY_SENT = "give `direction: out` and a host as the target, for the adapter's PTER register"

Direction = Annotated[
    Literal["both", "in", "out"],
    Field(description="`both`, or only what goes `in` to the target or `out` of it"),
]


class OnPackets(Fault):
    """Off the twin these act at a host, so they reach only the hosts' own cables."""

    def options(self, ground: Ground) -> list[Ends]:
        options, way = super().options(ground), self.way(ground)
        if way is ways.WIRE:
            return options
        outlets = ground.scope.outlets
        for end in (end for ends in options for end in ends):
            if not self._own_end(ground, end):
                raise ValueError(
                    f"here {self.kind} is made by {way.name} on a host, and {ground.topology.cable_at[end]} has none "
                    "of the inventory's hosts on it"
                )
        if way is ways.NETEM:  # A port with no IPoIB interface carries nothing that netem could reach.
            options = [tuple(e for e in ends if outlets[self._own_end(ground, e) or e].interface) for ends in options]
            if not all(options):
                raise ValueError(f"{self.target!r} has no IPoIB interface with an address")
        return options

    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        way, sites = self.way(ground), []
        for end in ends:
            own, direction = self._own_end(ground, end), getattr(self, "direction", "both")
            if own is None:
                sites.append(
                    Site(end, host=ground.topology.operators[0], details=self._details(ground, end, direction))
                )
                continue
            host = ground.scope.outlets[own].host
            details = self._details(ground, own, direction if own == end else _OTHER_WAY[direction])
            sites.append(Site(own, host=host, details=details | {"program": ground.equip(way, host)}))
        return sites

    def _own_end(self, ground: Ground, end: Port) -> Port | None:
        return ground.scope.own_end(ground.topology.cable_at[end], end)

    def _details(self, ground: Ground, port: Port, direction: str) -> dict[str, Any]:
        return {"direction": direction}


def _for_pter(ber: float, key: str) -> dict[str, int]:
    """The register's mantissa has four bits."""
    if not 0 < ber < 1:
        raise MistakeError("PTER takes only a rate between 0 and 1", key)
    exponent = math.floor(math.log10(15.499 / ber))
    return {"mantissa": round(ber * 10**exponent), "exponent": exponent}


class PacketLoss(OnPackets):
    """Loses a random share of the packets."""

    ways: ClassVar = (ways.WIRE, ways.NETEM, ways.TAP, ways.PTER)
    signature: ClassVar = "`PortRcvErrors` rises by each lost packet, at the port that it was going to"

    rate: Annotated[Share, Field(description="the share of packets, in each direction")]
    burst: Annotated[float, Field(ge=1, le=10_000, description="the mean number that are lost in a row")] = 1
    direction: Direction = "both"

    @property
    def needs_relay(self) -> bool:
        return self.burst > 1

    def _details(self, ground: Ground, port: Port, direction: str) -> dict[str, Any]:
        if self.way(ground) is not ways.PTER:
            return {"direction": direction}
        if self.rate == 1:
            raise self.bypassed("use link_down")
        if direction != "out" or self.burst > 1:
            raise self.bypassed(f"leave out `burst`, and {_ONLY_SENT}")
        return _for_pter(-math.expm1(math.log1p(-self.rate) / _PACKET_BITS), "rate")


class Blackhole(OnPackets):
    """Drops packets in silence. The subnet manager sees nothing, so it routes nothing around it."""

    ways: ClassVar = (ways.WIRE, ways.NETEM, ways.TAP)
    instead: ClassVar = "link_down, or packet_loss with `direction: out`"
    signature: ClassVar = "no error counter moves; the far end receives fewer packets than were sent"

    rate: Annotated[Share, Field(description="the share of packets, in each direction")] = 1.0
    burst: Annotated[float, Field(ge=1, le=10_000, description="the mean number that are dropped in a row")] = 1
    direction: Direction = "both"

    @property
    def needs_relay(self) -> bool:
        return self.burst > 1


class Corruption(OnPackets):
    """Corrupts packets. The checksum catches each one, so it is discarded and sent again."""

    ways: ClassVar = (ways.WIRE, ways.NETEM, ways.TAP, ways.PTER_PACKETS)
    signature: ClassVar = "as `packet_loss`"

    rate: Annotated[Share, Field(description="the share of packets, in each direction")]
    direction: Direction = "both"

    def _details(self, ground: Ground, port: Port, direction: str) -> dict[str, Any]:
        if self.way(ground) is ways.PTER_PACKETS and direction != "out":
            raise self.bypassed(_ONLY_SENT)
        return {"direction": direction}


class BitErrors(OnPackets):
    """Flips bits at random, so that a long packet is likelier to be lost than a short one."""

    ways: ClassVar = (ways.WIRE, ways.TAP, ways.PTER)
    signature: ClassVar = "`SymbolErrorCounter` and `PortRcvErrors` rise at the receiving port"

    ber: Annotated[
        float,
        Field(ge=0, le=0.5, description="the share of bits, after error correction; `1e-6` spoils 3% of full packets"),
    ]

    def _details(self, ground: Ground, port: Port, direction: str) -> dict[str, Any]:
        return _for_pter(self.ber, "ber") if self.way(ground) is ways.PTER else {"direction": direction}


class Latency(OnPackets):
    """Delays packets. They stay in order, so a packet also waits for the one before it."""

    ways: ClassVar = (ways.WIRE, ways.NETEM, ways.TAP)
    instead: ClassVar = "congestion"
    signature: ClassVar = "none but a lower data rate"

    delay: Annotated[Seconds, Field(le=10, description="in each direction; at most 10 s")]
    jitter: Annotated[Seconds, Field(le=2, description="the standard deviation; for `uniform`, half the range")] = 0.0
    distribution: Annotated[
        Literal["uniform", "normal", "pareto"], Field(description="`uniform`, `normal` or `pareto`")
    ] = "normal"
    direction: Direction = "both"

    @property
    def needs_relay(self) -> bool:
        return True


class BandwidthLimit(OnPackets):
    """Holds the cable to a lower rate. What is over it waits, and is not lost."""

    ways: ClassVar = (ways.WIRE, ways.NETEM, ways.TAP)
    instead: ClassVar = "link_degrade"
    signature: ClassVar = (
        "the data rate falls while the ports' rate does not; `PortXmitWait` rises at those that feed it"
    )

    rate: Annotated[
        Bandwidth, Field(description="as `5Mb/s`, or a share of the link, which off a cluster is one of 50 Mb/s")
    ]
    direction: Direction = "both"

    def _details(self, ground: Ground, port: Port, direction: str) -> dict[str, Any]:
        outlets = ground.scope.outlets
        link_bps = (outlets.get(port) or next(iter(outlets.values()))).rate_bps
        if self.rate > link_bps:
            raise MistakeError(
                f"this link carries only {show_bandwidth(link_bps)}; a share, such as 10%, suits every lab", "rate"
            )
        return {"direction": direction, "rate_bps": max(1000, round(self.rate * (link_bps if self.rate <= 1 else 1)))}
