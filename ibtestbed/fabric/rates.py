"""A link's width and speed, written as ``ibnetdiscover`` writes them: ``4xNDR``."""

from functools import lru_cache

# Each speed's lane: the data rate that it is sold by, and the signalling rate that the tools print. In Gb/s.
_LANES = {
    "SDR": (2.5, 2.5),
    "DDR": (5.0, 5.0),
    "QDR": (10.0, 10.0),
    "FDR10": (10.0, 10.3125),
    "FDR": (14.0, 14.0625),
    "EDR": (25.0, 25.78125),
    "HDR": (50.0, 53.125),
    "NDR": (100.0, 106.25),
    "XDR": (200.0, 212.5),
}
SPEED = "|".join(_LANES)  # A pattern.


def width(rate: str) -> int:
    """Zero if it is not known."""
    lanes = rate.partition("x")[0]
    return int(lanes) if lanes.isdigit() else 0


def lane_gbps(rate: str) -> float:
    return _LANES.get(rate.partition("x")[2], (0.0,))[0]


@lru_cache
def gigabits(rate: str) -> float:
    return width(rate) * lane_gbps(rate)


def data_gbps(rate: str) -> float:
    """What it can carry. Up to QDR, a link is sold by its signalling rate, and ten bits of that carry eight."""
    return gigabits(rate) * (0.8 if rate.partition("x")[2] in ("SDR", "DDR", "QDR") else 1)


def signal_gbps(rate: str) -> float:
    """Of one lane."""
    return _LANES.get(rate.partition("x")[2], (0.0, 0.0))[1]


def of_lane(lanes: int, gbps: float) -> str:
    """At the speed that is nearest."""
    return f"{lanes}x{min(_LANES, key=lambda speed: abs(_LANES[speed][0] - gbps))}"


def of_signal(lanes: int, signal_gbps: float) -> str:
    return f"{lanes}x" + next((speed for speed, (_, signal) in _LANES.items() if signal == signal_gbps), "???")
