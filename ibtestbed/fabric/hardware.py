"""A campaign's ``hardware``: how fast a made-up fabric's links are. A cluster ignores it."""

from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from ibtestbed.fabric.builtin import is_built_in
from ibtestbed.fabric.topology import Topology, gigabits
from ibtestbed.schema import MistakeError, Section
from ibtestbed.units import Bandwidth, show_bandwidth

DEFAULT_SLOWDOWN = 4000  # At this, the wire and not the machine's load sets the default job's pace.
_RATES = {
    gigabits(f"4x{speed}") * 1e9: f"4x{speed}" for speed in ("SDR", "DDR", "QDR", "FDR", "EDR", "HDR", "NDR", "XDR")
}


def _of_a_link(rate_bps: float) -> float:
    if rate_bps not in _RATES:
        known = ", ".join(map(show_bandwidth, _RATES))
        raise ValueError(f"no InfiniBand link runs at {show_bandwidth(rate_bps)}; the rates are {known}")
    return rate_bps


def _by_speed(value: object) -> object:
    """A link is also known by its speed, such as NDR."""
    named = {rate.removeprefix("4x"): rate_bps for rate_bps, rate in _RATES.items()}
    return show_bandwidth(named[name]) if (name := str(value).strip().upper()) in named else value


class Hardware(Section):
    link_rate: Annotated[Bandwidth, AfterValidator(_of_a_link), BeforeValidator(_by_speed)] | None = None
    slowdown: Annotated[int, Field(ge=1, le=100_000)] = DEFAULT_SLOWDOWN

    def applied_to(self, topology: Topology, source: str) -> Topology:
        """The topology with these rates. ``source`` is the built-in name or the file that it was made from."""
        topology = replace(topology, slowdown=self.slowdown)
        if self.link_rate is None:
            return topology
        if not is_built_in(source):
            message = f"link_rate is for a built-in topology, and the cables of {source} have their own rates"
            raise MistakeError(message, "hardware", "link_rate")
        rates = {str(cable.a): _RATES[self.link_rate] for cable in topology.cables}
        return replace(topology, rates=rates, rate_gbps=self.link_rate / 1e9)
