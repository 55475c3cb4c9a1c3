"""Writes a topology in the format that ibsim loads."""

from ibtestbed.fabric.topology import Topology

RATE = "4xHDR"  # ibsim takes the rate from a comment, and knows none above HDR.


def netfile(topology: Topology) -> str:
    blocks = []
    for node in topology.nodes:
        key, kind = ("switchguid", "Switch") if node.kind == "switch" else ("caguid", "Ca")
        lines = [f"{key}={node.guid:#x}", f'{kind}\t{node.port_count} "{node.name}"']
        for port in topology.ports_of(node.name):
            peer = topology.peer(port)
            lines.append(f'[{port.number}]\t"{peer.node}"[{peer.number}]\t# lid 0 lmc 0 "{peer.node}" lid 0 {RATE}')
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)
