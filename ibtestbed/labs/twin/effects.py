"""What can be done to a cable, as ``ibtwin wire add`` is told it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.topology import Cable, Port, Topology

_SHARES = ("loss", "corrupt", "drop", "ber")
_WORDS = {"direction": ("both", "in", "out"), "distribution": ("uniform", "normal", "pareto")}


@dataclass(frozen=True)
class Effect:
    cable: Cable
    senders: tuple[Port, ...]  # The ends whose packets it acts on.
    text: str
    seed: int = 0
    loss: float = 0  # Counted as receive errors.
    burst: float = 1  # The mean number in a row, of `loss` or of `drop`.
    corrupt: float = 0  # Counted alike, since the checksum catches it.
    drop: float = 0  # Counted nowhere.
    ber: float = 0
    delay: float | None = None
    jitter: float = 0
    distribution: str = "uniform"
    rate: float | None = None  # Bits a second.

    @property
    def is_relayed(self) -> bool:
        return self.delay is not None or self.burst > 1


def parse_effect(topology: Topology, port: str, words: Sequence[str], seed: int) -> Effect:
    ports = {str(end): end for end in topology.cable_at}
    if port not in ports:
        raise InputError(unknown("port", port, ports))
    keys = [*(each.name for each in fields(Effect)[4:]), "direction"]
    given = dict(word.split("=", 1) for word in words)
    for key, value in given.items():
        if key not in keys:
            raise InputError(unknown("setting", key, keys))
        if key in _WORDS:
            if value not in _WORDS[key]:
                raise InputError(unknown(key, value, _WORDS[key]))
        elif not (1000 if key == "rate" else 0) <= float(value) <= (1 if key in _SHARES else 1e13):
            raise InputError(f"{key}={value} is out of range")
    near, cable = ports[port], topology.cable_at[ports[port]]
    senders = {"both": tuple(cable), "out": (near,), "in": (topology.peer(near),)}[given.get("direction", "both")]
    numbers = {key: float(value) for key, value in given.items() if key not in _WORDS}
    distribution = given.get("distribution", "uniform")
    return Effect(cable, senders, f"{' '.join(words)} on {cable}", seed, distribution=distribution, **numbers)


def chance_of_an_error(ber: float, size: int) -> float:
    """In a packet of so many bytes."""
    return -math.expm1(8 * size * math.log1p(-ber)) if ber < 1 else 1.0
