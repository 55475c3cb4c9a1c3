"""The vm lab's fabric: a few guests on one switch."""

from ibtestbed.fabric.topology import Cable, Node, Port, Topology

# furnish.sh and the files under guest/ have these too.
MOST_GUESTS = 8
SIMULATOR_ADDRESS, CONTROL_PORT = "10.0.0.254", 7000


def guests(count: int) -> tuple[str, ...]:
    return tuple(f"node{each}" for each in range(1, count + 1))


def number(guest: str) -> int:
    return int(guest.removeprefix("node"))


def fabric(count: int) -> Topology:
    names = guests(count)
    adapters = (Node(name, "adapter", 0x0200_0000_0010_0000 + 0x100 * number(name), 1, "ibsim0") for name in names)
    return Topology(
        name="single-switch",
        nodes=(Node("leaf1", "switch", 0x0200_0000_0020_0100, count), *adapters),
        cables=tuple(Cable(Port("leaf1", number(name)), Port(name, 1)) for name in names),
        compute=names,
        subnet_managers=names[:1],
        rate_gbps=200,
    )


def taps(guest: str) -> list[str]:
    """Those under its ``eth0``, ``ib0`` and ``ib1``."""
    return [guest, f"{guest}ib0", f"{guest}ib1"]


def address(guest: str, network: int) -> str:
    """Network 0 is for management, and 1 is the fabric."""
    return f"10.{network}.0.{number(guest)}"
