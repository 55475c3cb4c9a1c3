"""What a lab lets a campaign do."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ibtestbed.fabric.topology import Cable, Port, Topology


@dataclass(frozen=True)
class Scope:
    capabilities: Collection[str]
    topology: Topology | None = None  # None where the campaign chooses it.
    ports: Collection[Port] | None = None  # Those that a fault may change. None for all.
    aliases: Mapping[str, str] = field(default_factory=dict)  # The twin's names for the hosts.
    # Each with its reason, in words:
    lifelines: Mapping[Cable, str] = field(default_factory=dict)  # Cables that must not be cut.
    powerless: Mapping[str, str] = field(default_factory=dict)  # Hosts that may not run the InfiniBand tools.
    one_way: Mapping[str, str] = field(default_factory=dict)  # Hosts that could not enable their own port again.

    def may_change(self, port: Port) -> bool:
        return self.ports is None or port in self.ports

    def rename(self, target: str) -> str:
        """Replace the alias that a node's or a target's name starts with."""
        return re.sub(r"^[^:/]+", lambda head: self.aliases.get(head[0], head[0]), target)
