"""What a cable does by physics: it loses, spoils and delays packets, and carries only so many."""

import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence

from ibtestbed.errors import InputError
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.labs.twin.drops import Drop, Drops, size_classes
from ibtestbed.labs.twin.effects import Effect, chance_of_an_error, parse_effect
from ibtestbed.labs.twin.relays import Relays
from ibtestbed.labs.twin.shapers import Shapers


class Wire:
    """Each effect has a name, and is added and removed alone. Those on one cable add up."""

    def __init__(
        self, topology: Topology, drops: Drops, relays: Relays, shapers: Shapers, lay: Callable[[Cable], None]
    ) -> None:
        self._lay = lay
        self._topology = topology
        self._drops = drops
        self._relays = relays
        self._shapers = shapers
        self._effects: dict[str, Effect] = {}
        self._guard = threading.RLock()

    def add(self, name: str, port: str, words: Sequence[str], seed: int) -> None:
        if not re.fullmatch(r"\w{1,100}", name, re.ASCII):
            raise InputError("an effect is named with letters, digits and underscores")
        effect = parse_effect(self._topology, port, words, seed)
        self._lay(effect.cable)
        with self._guard:
            self._effects[name] = effect
            self._drops.add(f"wire_{name}", [drop for end in effect.senders for drop in self._drops_of(effect, end)])
            self._apply()

    def remove(self, name: str) -> None:
        with self._guard:
            self._drops.remove(f"wire_{name}")
            self._effects.pop(name, None)
            self._apply()

    def show(self, name: str) -> str:
        """By what the kernel holds now."""
        with self._guard:
            if not (effect := self._effects.get(name)):
                return "absent"
            is_whole = (
                f"wire_{name}" in self._drops.held()
                and (not effect.is_relayed or self._relays.is_in(effect.cable))
                and all(not effect.rate or self._shapers.rate_bps(end) <= effect.rate + 8 for end in effect.senders)
            )
            return f"{'in place' if is_whole else 'broken'}: {effect.text}"

    def effects(self) -> list[str]:
        with self._guard:
            return [effect.text for effect in self._effects.values()]

    def count(self) -> None:
        with self._guard:
            self._relays.follow(self._effects)
        self._shapers.count_waits()

    def _apply(self) -> None:
        self._relays.follow(self._effects)
        caps: dict[Port, float] = {}
        for effect in self._effects.values():
            caps |= {end: min(effect.rate, caps.get(end, math.inf)) for end in effect.senders if effect.rate}
        self._shapers.cap(caps)

    def _drops_of(self, effect: Effect, sender: Port) -> Iterator[Drop]:
        receiver = self._topology.peer(sender)
        spoilt = ((receiver, "PortRcvErrors"),)
        yield Drop(sender, effect.loss * (effect.burst <= 1), spoilt)
        yield Drop(sender, effect.corrupt, spoilt)
        yield Drop(sender, effect.drop * (effect.burst <= 1), ())
        for sizes, size in size_classes():
            yield Drop(sender, chance_of_an_error(effect.ber, size), (*spoilt, (receiver, "SymbolErrorCounter")), sizes)
