"""Loses packets with nftables, and counts them as the ports would."""

import itertools
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.nftables import Nftables

_STEPS = 10**9
_HEADER_BYTES = 14  # An interface counts them, and nftables does not.


@dataclass(frozen=True)
class Drop:
    sender: Port
    chance: float
    counted: tuple[tuple[Port, str], ...]  # The counters that each lost packet moves.
    sizes: tuple[int, int] = (0, 1 << 16)
    is_on_the_wire: bool = True  # Otherwise the switch refused it.


class Drops:
    """Each set is one table on the cable's switch end, so each is added and removed alone."""

    def __init__(self, topology: Topology, counters: Counters) -> None:
        self._topology = topology
        self._counters = counters
        self._sets: dict[str, tuple[Sequence[Drop], Counter[tuple[int, str]]]] = {}
        self._nftables = Nftables()
        self._guard = threading.RLock()

    def add(self, name: str, drops: Sequence[Drop]) -> None:
        chains = [self._chain(number, drop) for number, drop in enumerate(drops) if round(drop.chance * _STEPS)]
        with self._guard:
            self.remove(name)
            self._nftables.run(f"table bridge drops_{name} {{\n{''.join(chains)}}}\n")
            self._sets[name] = drops, Counter()

    def remove(self, name: str) -> None:
        with self._guard:
            if name in self._sets:
                self.count()
                self._nftables.run(f"delete table bridge drops_{name}")
                del self._sets[name]

    def held(self) -> set[str]:
        """Those that the kernel has now."""
        with self._guard:
            return {table["name"].removeprefix("drops_") for table in self._nftables.held("table")}

    def count(self) -> None:
        with self._guard:
            for rule in self._nftables.held("rule") if self._sets else ():
                drops, seen = self._sets[rule["table"].removeprefix("drops_")]
                number = int(rule["chain"].removeprefix("drop"))
                totals = next(part["counter"] for part in rule["expr"] if "counter" in part)
                lost, size_bytes = (totals[unit] - seen[number, unit] for unit in ("packets", "bytes"))
                seen.update({(number, "packets"): lost, (number, "bytes"): size_bytes})
                if drops[number].is_on_the_wire:
                    self._counters.lose(drops[number].sender, lost, size_bytes + lost * _HEADER_BYTES)
                for port, counter in drops[number].counted:
                    self._counters.add(port, counter, lost)

    def _chain(self, number: int, drop: Drop) -> str:
        near = self._topology.cable_at[drop.sender].a
        hook, match = ("postrouting", "oifname") if drop.sender == near else ("prerouting", "iifname")
        names = ", ".join(f'"{name(self._topology, near)}"' for name in (layout.bridge_port, layout.relay_port))
        chance = f"numgen random mod {_STEPS} offset 1 <= {round(drop.chance * _STEPS)}"
        rule = f"{match} {{ {names} }} meta length {drop.sizes[0]}-{drop.sizes[1]} {chance} counter drop"
        return f"chain drop{number} {{ type filter hook {hook} priority 0; {rule}; }}\n"


def size_classes() -> list[tuple[tuple[int, int], int]]:
    """Ranges of packet sizes, each with the size that stands for it. Acknowledgements and full packets are exact."""
    edges = [0, 64, 128, 256, 512, 1024, 1536, 2048, 3072, layout.MTU - 32]
    classes = [((low + 1, high), (low + high) // 2 if low else 52) for low, high in itertools.pairwise(edges)]
    return [*classes, ((edges[-1] + 1, 1 << 16), layout.MTU)]
