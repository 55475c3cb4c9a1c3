"""The vm lab's fabric: two guests on one switch."""

from ibtestbed.fabric.topology import Cable, Node, Port, Topology

GUESTS = ("node1", "node2")
SIMULATOR_ADDRESS = "10.0.0.254"  # The files under guest/ have it too.

TOPOLOGY = Topology(
    name="single-switch",
    nodes=(
        Node("leaf1", "switch", 0x0200_0000_0020_0100, len(GUESTS)),
        *(Node(name, "adapter", 0x0200_0000_0010_0000 + 0x100 * n, 1, "ibsim0") for n, name in enumerate(GUESTS, 1)),
    ),
    cables=tuple(Cable(Port("leaf1", n), Port(name, 1)) for n, name in enumerate(GUESTS, 1)),
    compute=GUESTS,
    subnet_managers=GUESTS[:1],
    rate_gbps=200,
)


def address(guest: str, network: int) -> str:
    """Network 0 is for management, and 1 is the fabric."""
    return f"10.{network}.0.{GUESTS.index(guest) + 1}"
