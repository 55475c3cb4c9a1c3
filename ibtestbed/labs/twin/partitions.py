"""Enforces the P_Key tables that OpenSM writes. ibsim keeps them, and does nothing with them."""

import contextlib
from collections.abc import Iterable

from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.twin import layout, mad
from ibtestbed.labs.twin.drops import Drop, Drops

# OpenSM takes no port out of the default partition, so IPoIB is in one of its own.
_RULES = f"Default=0x7fff : ALL=full ;\njobs={layout.PKEY:#06x}, ipoib : ALL=full ;\n"


class Partitions:
    def __init__(self, topology: Topology, client: mad.Client, drops: Drops) -> None:
        self._topology = topology
        self._client = client
        self._drops = drops
        self._files = [layout.partitions_file(name) for name in topology.subnet_managers]
        self.outsiders: frozenset[Port] = frozenset()
        for file in self._files:
            file.parent.mkdir(parents=True)
            file.write_text(_RULES)

    def enforce(self, hosts: Iterable[str]) -> None:
        """A port that is not a member of IPoIB's partition is stopped at its switch, both ways."""
        with contextlib.suppress(OSError):
            if not self.outsiders and all(file.read_text() == _RULES for file in self._files):
                return
        for number, port in enumerate(port for host in hosts for port in self._topology.rails(host)):
            switch = self._topology.peer(port)
            try:
                with self._client.at(switch.node):
                    is_member = layout.PKEY in {key & 0x7FFF for key in self._client.pkeys_beyond(switch.number)}
            except ConnectionError:
                continue
            if is_member and port in self.outsiders:
                self._drops.remove(f"pkey_{number}")
                self.outsiders -= {port}
            elif not is_member and port not in self.outsiders:
                ways = [(port, "PortRcvConstraintErrors"), (switch, "PortXmitConstraintErrors")]
                refused = [Drop(sender, 1, ((switch, name),), is_on_the_wire=False) for sender, name in ways]
                self._drops.add(f"pkey_{number}", refused)
                self.outsiders |= {port}
