"""The guests' cables, made of the twin's parts, so that a fault acts where a guest cannot see it.

A guest's tap is bridged to a veth pair, whose other end is a port of a bridge that learns as Ethernet does.
Each guest has a second tap, to fail over to, that is on that bridge itself and that ibsim knows nothing of.
"""

import socketserver
import threading

from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.labs.twin import control
from ibtestbed.labs.twin import layout as twin_layout
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.drops import Drops
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.programs import batch
from ibtestbed.labs.twin.relays import Relays
from ibtestbed.labs.twin.shapers import Shapers
from ibtestbed.labs.twin.wire import Wire
from ibtestbed.labs.vm.layout import CONTROL_PORT, SIMULATOR_ADDRESS, taps


def lay(topology: Topology) -> None:
    lines = ["link set lo up", "link add mgmt up type bridge", "link add fabric up type bridge"]
    lines.append(f"address add {SIMULATOR_ADDRESS}/24 dev mgmt")
    for cable in topology.cables:
        port, guest = twin_layout.bridge_port(topology, cable.a), cable.b.node
        lines.append(f"link add {guest}br up type bridge")
        for tap, bridge in zip(taps(guest), ("mgmt", f"{guest}br", "fabric"), strict=True):
            lines += [f"tuntap add {tap} mode tap", f"link set {tap} master {bridge} up"]
        # With indexes of its own, the kernel does not put off a change of carrier.
        index = 100_000 + 2 * cable.a.number
        lines.append(f"link add {port} index {index} type veth peer name {guest}end index {index + 1}")
        lines += [f"link set {port} master fabric up", f"link set {guest}end master {guest}br up"]
    batch("ip", lines)


class Cables:
    def __init__(self, topology: Topology, counters: Counters) -> None:
        self._topology = topology
        self._up = set(topology.cables)
        self._drops = Drops(topology, counters)
        self._shapers = Shapers(topology, counters, self._interface)
        self._wire = Wire(
            topology, self._drops, Relays(topology, self._divert, counters), self._shapers, lambda _: None
        )
        self._serve()

    def follow(self, subnet: Subnet) -> None:
        cables = self._topology.cables
        self._shapers.follow(subnet, cables)
        up: set[Cable] = {c for c in cables if all(subnet.ports[end].physical == "LinkUp" for end in c)}
        batch("ip", (f"link set {self._interface(c.a)[0]} {'up' if c in up else 'down'}" for c in up ^ self._up))
        self._up = up

    def count(self) -> None:
        self._drops.count()
        self._wire.count()

    def _interface(self, port: Port) -> tuple[str, None]:
        is_switch = self._topology.is_switch(port.node)
        return twin_layout.bridge_port(self._topology, port) if is_switch else f"{port.node}end", None

    def _divert(self, port: Port, to_relay: bool) -> None:
        names = [twin_layout.bridge_port(self._topology, port), twin_layout.relay_port(self._topology, port)]
        leaving, joining = names if to_relay else reversed(names)
        batch("ip", [f"link set {joining} master fabric", f"link set {leaving} nomaster"])

    def _serve(self) -> None:
        """A guest's ``ibtwin`` cannot close half of its connection, so it first says how many words follow."""
        wire = self._wire

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                def word() -> str:
                    return b"".join(iter(lambda: self.rfile.read(1) or b"\0", b"\0")).decode()

                def answer() -> str:
                    return control.order_wire(wire, *(word() for _ in range(int(word()))))

                self.wfile.write(control.reply(answer))

        server = socketserver.ThreadingTCPServer((SIMULATOR_ADDRESS, CONTROL_PORT), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
