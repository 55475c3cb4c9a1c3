"""What a cable does by physics: it loses packets."""

import re
import threading
from dataclasses import dataclass, field

from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.topology import Cable, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.nftables import Nftables

_STEPS = 10**9


@dataclass
class _Loss:
    cable: Cable
    rate: float
    counted: list[int] = field(default_factory=lambda: [0, 0])  # Lost on the way to each end.


class Wire:
    """Each loss is one nftables table on the cable's switch end, so each is added and removed alone."""

    def __init__(self, topology: Topology, counters: Counters) -> None:
        self._topology = topology
        self._counters = counters
        self._losses: dict[str, _Loss] = {}
        self._nftables = Nftables()
        self._guard = threading.RLock()

    def add_loss(self, name: str, port: str, rate: float) -> None:
        cables = {str(end): cable for end, cable in self._topology.cable_at.items()}
        if not re.fullmatch(r"\w{1,100}", name, re.ASCII):
            raise InputError("a loss is named with letters, digits and underscores")
        if port not in cables:
            raise InputError(unknown("port", port, cables))
        if not 0 <= rate <= 1:
            raise InputError("a rate of loss is a fraction from 0 to 1")
        interface = layout.interface(self._topology, cables[port].a)
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; "
            f'{match} "{interface}" numgen random mod {_STEPS} offset 1 <= {round(rate * _STEPS)} counter drop; }}\n'
            for hook, match in [("prerouting", "iifname"), ("postrouting", "oifname")]
            if round(rate * _STEPS)
        ]
        with self._guard:
            self.remove_loss(name)
            self._nftables.run(f"table bridge loss_{name} {{\n{''.join(chains)}}}\n")
            self._losses[name] = _Loss(cables[port], rate)

    def remove_loss(self, name: str) -> None:
        with self._guard:
            if name in self._losses:
                self.count_drops()
                self._nftables.run(f"delete table bridge loss_{name}")
                del self._losses[name]

    def losses(self) -> dict[str, str]:
        """Those that the kernel holds now."""
        with self._guard:
            tables = [table["name"] for table in self._nftables.held("table")]
            return {
                name: f"{loss.rate * 100:g}% loss on {loss.cable}"
                for name, loss in self._losses.items()
                if f"loss_{name}" in tables
            }

    def count_drops(self) -> None:
        """A packet that a cable spoils is a receive error at the port it was going to."""
        with self._guard:
            if not self._losses:
                return
            for rule in self._nftables.held("rule"):
                if loss := self._losses.get(rule["table"].removeprefix("loss_")):
                    end = 0 if rule["chain"] == "prerouting" else 1
                    dropped = next(part["counter"]["packets"] for part in rule["expr"] if "counter" in part)
                    self._counters.add(loss.cable[end], "PortRcvErrors", dropped - loss.counted[end])
                    loss.counted[end] = dropped
