"""Faults that change the state of links."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ibtestbed.errors import unknown
from ibtestbed.fabric.scope import LEAST_TRAINING_S, MOST_TRAINING_S, SPEEDS
from ibtestbed.faults import ways
from ibtestbed.faults.base import Ends, Fault, Ground, Site
from ibtestbed.faults.inband import sites_in_band
from ibtestbed.faults.timing import Span
from ibtestbed.schema import MistakeError

_MOST_CYCLES = 10_000
_MLXLINK_S = 2.0  # It sleeps this long after it has taken a port down.
_UPPER = BeforeValidator(lambda word: word.strip().upper() if isinstance(word, str) else word)


class LinkDown(Fault):
    """Takes each of the target's cables down."""

    ways: ClassVar = (ways.PORTS,)
    signature: ClassVar = "both ends are Down, and `LinkDownedCounter` rises at both"

    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        scope = ground.scope
        tools = {
            host: name
            for host in scope.one_way
            for name in ("mstlink", "mlxlink")
            if scope.equipment[host].is_root and name in scope.equipment[host].programs
        }
        one_way = {host: why for host, why in scope.one_way.items() if host not in tools}
        sites = [
            replace(site, details={"mlxlink": tools[site.host]}) if site.host in tools and site.route == (0,) else site
            for site in sites_in_band(self, replace(ground, scope=replace(scope, one_way=one_way)), ends)
        ]
        key, down_s = ("down", self.flap_s[0]) if self.flap_s else ("duration", self.duration)
        if down_s < _MLXLINK_S and (slow := [site for site in sites if site.details]):
            raise MistakeError(
                f"{slow[0].host} must cut its port with {slow[0].details['mlxlink']}, which keeps it down for "
                f"{_MLXLINK_S:g}s at least; give that much or more",
                key,
            )
        return sites


class LinkFlap(LinkDown):
    """Takes the target's cables down and up by turns, for the duration. Each turn is read back."""

    signature: ClassVar = "`LinkDownedCounter` rises by one in each cycle"

    down: Annotated[Span, Field(description="the time down in each cycle")]
    up: Annotated[Span, Field(description="the time up, in which the link must train; on hardware, 2s at least")]

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if self.duration / (self.down + self.up) > _MOST_CYCLES:
            raise MistakeError(f"a flap may have {_MOST_CYCLES:,} cycles at most", "duration")
        return self

    @property
    def flap_s(self) -> tuple[float, float]:
        return self.down, self.up

    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        if ground.scope.has_real_links and self.up < LEAST_TRAINING_S and self.duration > self.down + self.up:
            raise MistakeError(
                f"a real link takes from {LEAST_TRAINING_S:g}s to {MOST_TRAINING_S:g}s to train, so it would not be "
                "back before the next cut; give a longer 'up'",
                "up",
            )
        return super().sites(ground, ends)


class SwitchDown(LinkDown):
    """Takes down every cable of a switch, in an order that can be undone."""

    takes_as_target: ClassVar = "a switch"
    signature: ClassVar = "the switch does not answer, and `LinkDownedCounter` rises at every port around it"

    def options(self, ground: Ground) -> list[Ends]:
        switches = {node.name: f"{node.guid:x}" for node in ground.topology.switches}
        is_guid = self.target.lower().removeprefix("0x").lstrip("0") in switches.values()
        if ground.topology.cables and self.target not in switches and not is_guid:
            raise ValueError(unknown("switch", self.target, switches))
        return super().options(ground)


class LinkDegrade(Fault):
    """Retrains the target's cables at a lower width or speed, or both."""

    ways: ClassVar = (ways.RETRAIN,)
    signature: ClassVar = (
        "the ports' rate falls, and `LinkDownedCounter` rises at each retraining; under load, so does `PortXmitWait` "
        "at the ports that feed the cable"
    )

    width: Annotated[Literal["1X", "2X", "4X"] | None, _UPPER, Field(description="`1X`, `2X` or `4X`")] = None
    speed: Annotated[str | None, _UPPER, Field(description="`SDR` to `NDR`; ibsim has only `FDR`, `EDR` and `HDR`")] = (
        None
    )

    @model_validator(mode="after")
    def _has_a_rate(self) -> Self:
        if not (self.width or self.speed):
            raise MistakeError("link_degrade needs a 'width', a 'speed', or both")
        if self.speed and self.speed not in SPEEDS:
            raise MistakeError(unknown("speed", self.speed, SPEEDS), "speed")
        return self

    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        if self.speed and self.speed not in ground.scope.speeds:
            raise MistakeError(f"this lab's links can be only {', '.join(ground.scope.speeds)}", "speed")
        return sites_in_band(self, ground, ends)


class HcaReset(Fault):
    """Takes a host's adapters off the bus, and brings them back. Every port of an adapter goes with it.

    It is refused on a host that has Lustre's `ko2iblnd` loaded, which does not let go of an adapter.
    """

    ways: ClassVar = (ways.TWIN_ADAPTER, ways.PCI)
    takes_as_target: ClassVar = "a host, or one of its ports"
    signature: ClassVar = "`LinkDownedCounter` rises at the switch, and the adapter's own counters start again from 0"

    def options(self, ground: Ground) -> list[Ends]:
        topology, scope = ground.topology, ground.scope
        options = [[scope.own_end(topology.cable_at[end], end) for end in ends] for ends in super().options(ground)]
        if any(None in ends for ends in options):
            raise ValueError(f"{self.target!r} is not one of the lab's hosts, or a port of one")
        adapters = [dict.fromkeys(end.node for end in ends if end) for ends in options]
        return [tuple(port for name in names for port in topology.ports_of(name)) for names in adapters]

    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        sites = {}
        for end in filter(ground.scope.outlets.__contains__, reversed(ends)):
            way, outlet = self.way(ground), ground.scope.outlets[end]
            ground.equip(way, outlet.host)
            if way is ways.PCI and not outlet.pci:
                raise ValueError(f"{end.node} is not a PCI function of its own, apart from the one that carries SSH")
            if ground.scope.equipment[outlet.host].has_lustre:
                raise ValueError(
                    f"{outlet.host} has Lustre's ko2iblnd loaded, which does not let go of an adapter, so the reset "
                    "and its undo could hang. Unmount Lustre and run `lustre_rmmod` there, or use link_down"
                )
            sites[end.node] = Site(end, host=outlet.host, details={"adapter": end.node, "pci": outlet.pci})
        return list(sites.values())
