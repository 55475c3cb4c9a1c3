"""Writes a topology in the format that ibsim loads."""

from ibtestbed.fabric.topology import Topology


def netfile(topology: Topology) -> str:
    blocks = []
    for node in topology.nodes:
        key, kind = ("switchguid", "Switch") if node.kind == "switch" else ("caguid", "Ca")
        lines = [f"{key}={node.guid:#x}", f'{kind}\t{node.port_count} "{node.name}"']
        for port in topology.ports_of(node.name):
            peer = topology.peer(port)
            # ibsim takes the rate from the comment, and knows none above HDR.
            lines.append(f'[{port.number}]\t"{peer.node}"[{peer.number}]\t# lid 0 lmc 0 "{peer.node}" lid 0 4xHDR')
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)
