"""Writes a topology in the format that ibsim loads."""

from ibtestbed.fabric.topology import Topology

RATE = "4xHDR"  # ibsim knows none above HDR.
# Every lower width and speed is enabled too, since ibsim dies if a cable's two ends have none in common.
_ENABLED = "w=19 s=7 e=7"


def netfile(topology: Topology) -> str:
    blocks = []
    for node in topology.nodes:
        key, kind = ("switchguid", "Switch") if node.kind == "switch" else ("caguid", "Ca")
        lines = [f"{key}={node.guid:#x}", f'{kind}\t{node.port_count} "{node.name}"']
        for port in topology.ports_of(node.name):
            peer = topology.peer(port)
            lines.append(f'[{port.number}]\t"{peer.node}"[{peer.number}]\t{_ENABLED}')
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)
