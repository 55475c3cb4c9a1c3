"""The topologies that a campaign can name."""

from ibtestbed.fabric.topology import Cable, Node, Port, Topology

DEFAULT = "leaf-spine"
_DEVICE = "ibsim0"


def _leaf_spine() -> Topology:
    compute = ("node1", "node2", "node3", "node4")
    # The GUIDs have the locally administered bit set, so that none is a real device's.
    nodes = [Node(name, "adapter", 0x0200_0000_0010_0000 + 0x100 * n, 2, _DEVICE) for n, name in enumerate(compute, 1)]
    cables = []
    for n, name in enumerate(compute, 1):
        first, second = ("leaf1", "leaf2") if n <= 2 else ("leaf2", "leaf1")
        cables += [Cable(Port(first, n), Port(name, 1)), Cable(Port(second, n), Port(name, 2))]
    for n in (1, 2):
        nodes += [
            Node(f"leaf{n}", "switch", 0x0200_0000_0020_0000 + 0x100 * n, 6),
            Node(f"spine{n}", "switch", 0x0200_0000_0030_0000 + 0x100 * n, 3),
            Node(f"sm{n}", "adapter", 0x0200_0000_0040_0000 + 0x100 * n, 1, _DEVICE),
        ]
        cables += [
            Cable(Port(f"leaf{n}", 5), Port("spine1", n)),
            Cable(Port(f"leaf{n}", 6), Port("spine2", n)),
            Cable(Port(f"spine{n}", 3), Port(f"sm{n}", 1)),
        ]
    nodes.sort(key=lambda node: node.guid)
    return Topology(DEFAULT, tuple(nodes), tuple(sorted(cables)), compute, ("sm1", "sm2"), rate_gbps=200)


TOPOLOGIES = {DEFAULT: _leaf_spine()}
