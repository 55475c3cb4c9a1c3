"""Bridges and veth pairs that carry real packets the way the subnet's tables say."""

import threading

from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.programs import batch, run

# IPv6 would put its own packets on the cables. A saved TCP metric would carry one trial's losses into the next.
# Reno is the one congestion control that every kernel lets a namespace choose, and at such short round trips
# CUBIC acts as it does. A kernel may lack any of these settings.
_TUNE = """
for setting in ipv6/conf/all/disable_ipv6=1 ipv6/conf/default/disable_ipv6=1 \
        ipv4/tcp_no_metrics_save=1 ipv4/tcp_congestion_control=reno \
        bridge/bridge-nf-call-iptables=0 bridge/bridge-nf-call-arptables=0; do
    file=/proc/sys/net/${setting%=*}
    if [ -w "$file" ]; then echo "${setting#*=}" > "$file"; fi
done
"""


class DataPlane:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._up: set[Cable] = set()
        self._lids: dict[Port, int] = {}
        self._entries: dict[tuple[str, int], Port] = {}
        self._diverted: set[Port] = set()
        self._guard = threading.Lock()
        self._build()

    def follow(self, subnet: Subnet) -> None:
        """Copy the LIDs, the forwarding tables and the state of each cable."""
        self._follow_cables(subnet)
        self._follow_lids(subnet)
        with self._guard:
            self._follow_tables(subnet)

    def divert(self, port: Port, to_relay: bool) -> None:
        """Swap a switch's port and its relay's in the bridge. Packets that come just then are lost."""
        with self._guard:
            leaving = f"link set {self._member(port)} nomaster"
            self._diverted = self._diverted | {port} if to_relay else self._diverted - {port}
            batch("ip", [*self._joining(port), leaving])
            self._write([("replace", key, port) for key, own in self._entries.items() if own == port])

    def _interface(self, port: Port) -> str:
        return layout.interface(self._topology, port)

    def _member(self, port: Port) -> str:
        """The interface that stands for a switch's port in its bridge."""
        return layout.relay_port(self._topology, port) if port in self._diverted else self._interface(port)

    def _joining(self, port: Port) -> list[str]:
        name = self._member(port)
        return [
            f"link set {name} master {layout.bridge(self._topology, port.node)}",
            f"link set {name} type bridge_slave learning off flood off mcast_flood off bcast_flood off",
        ]

    def _build(self) -> None:
        topology = self._topology
        hosts = [node.name for node in topology.adapters]
        batch("ip", (f"netns add {host}" for host in hosts))
        for host in (None, *hosts):
            run("sh", "-c", _TUNE, node=host)
        links = ["link set lo up", "link add mgmt up type bridge mcast_snooping 0"]
        links += [
            f"link add {layout.bridge(topology, s.name)} up type bridge mcast_snooping 0" for s in topology.switches
        ]
        for number, host in enumerate(hosts):
            links.append(f"link add mgmt{number} master mgmt up type veth peer name eth0 netns {host}")
        # One segment to a packet, so that loss and counters see packets of the size that a cable carries.
        shape = f"mtu {layout.MTU} gso_max_segs 1"
        for number, (a, b) in enumerate(topology.cables):
            # The kernel puts off a carrier change for up to a second where a veth's two ends have the same index.
            far = "" if topology.is_switch(b.node) else f"netns {b.node}"
            links.append(
                f"link add {self._interface(a)} index {1000 + 2 * number} {shape} type veth "
                f"peer name {self._interface(b)} index {1001 + 2 * number} {shape} {far}"
            )
        switch_ports = [port for switch in topology.switches for port in topology.ports_of(switch.name)]
        links += [line for port in switch_ports for line in self._joining(port)]
        links += [f"link set {self._interface(cable.b)} up" for cable in topology.cables if topology.is_trunk(cable)]
        batch("ip", links)
        for host in hosts:
            self._build_host(host)

    def _build_host(self, host: str) -> None:
        ports = self._topology.ports_of(host)
        lines = ["link set lo up"]
        for network, name in [(0, "eth0"), *((port.number, self._interface(port)) for port in ports)]:
            lines += [
                f"addr add {layout.address(self._topology, host, network)}/16 dev {name}",
                f"link set {name} up",
            ]
        batch("ip", lines, host)

    def _follow_cables(self, subnet: Subnet) -> None:
        up = {cable for cable in self._topology.cables if all(subnet.ports[end].is_active for end in cable)}
        batch("ip", (f"link set {self._interface(c.a)} {'up' if c in up else 'down'}" for c in up ^ self._up))
        self._up = up

    def _follow_lids(self, subnet: Subnet) -> None:
        lids = {port: lid for port in self._topology.adapter_ports if (lid := subnet.ports[port].lid)}
        if lids == self._lids:
            return
        for host in self._topology.adapters:
            lines = []
            for own in (port for port in lids if port.node == host.name):
                name = self._interface(own)
                lines.append(f"link set {name} address {layout.mac(lids[own])}")
                lines += [
                    f"neigh replace {layout.address(self._topology, other.node, other.number)} "
                    f"lladdr {layout.mac(lid)} dev {name} nud permanent"
                    for other, lid in lids.items()
                    if other.number == own.number and other != own
                ]
            batch("ip", lines, host.name)
        self._lids = lids

    def _follow_tables(self, subnet: Subnet) -> None:
        entries = {
            (switch, lid): Port(switch, number)
            for switch, table in subnet.tables.items()
            for lid, number in table.items()
            if Port(switch, number) in self._topology.cable_at
        }
        changes = [("del", key, port) for key, port in self._entries.items() if key not in entries]
        changes += [("replace", key, port) for key, port in entries.items() if self._entries.get(key) != port]
        self._write(changes)
        self._entries = entries

    def _write(self, changes: list[tuple[str, tuple[str, int], Port]]) -> None:
        lines = (f"fdb {verb} {layout.mac(lid)} dev {self._member(p)} master static" for verb, (_, lid), p in changes)
        batch("bridge", lines)
