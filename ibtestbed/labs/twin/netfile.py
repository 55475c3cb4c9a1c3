"""Writes a topology in the format that ibsim loads."""

import re

from ibtestbed.fabric import rates
from ibtestbed.fabric.topology import Node, Topology

# Masks by lanes and by a lane's Gb/s. Every lower width and speed is enabled too, since ibsim dies if a cable's two
# ends have none in common. It knows no speed above HDR.
_WIDTHS = {1: 1, 2: 17, 4: 19, 8: 23, 12: 31}
_SPEEDS = {2.5: "s=1 e=0", 5: "s=3 e=0", 10: "s=7 e=0", 14: "s=7 e=1", 25: "s=7 e=3", 50: "s=7 e=7"}
FASTEST_LANE_GBPS = 50


def simulated_name(node: Node) -> str:
    """A client's name for its node is short."""
    return node.name if re.fullmatch(r"[\w.-]{1,30}", node.name) else f"{node.guid:#018x}"


def netfile(topology: Topology) -> str:
    blocks = []
    for node in topology.nodes:
        key, kind = ("switchguid", "Switch") if node.kind == "switch" else ("caguid", "Ca")
        description = re.sub(r'[^ -~]|"', "?", node.description or node.name)[:63]
        lines = [
            f"devid={node.model or 0}",
            f"{key}={node.guid:#x}",
            f'{kind}\t{node.port_count} "{simulated_name(node)}"\t# "{description}"',
        ]
        for port in topology.ports_of(node.name):
            peer, rate = topology.peer(port), topology.rate(topology.cable_at[port])
            enabled = f"w={_WIDTHS.get(rates.width(rate), 19)} {_SPEEDS.get(rates.lane_gbps(rate), _SPEEDS[50])}"
            lines.append(f'[{port.number}]\t"{simulated_name(topology.by_name[peer.node])}"[{peer.number}]\t{enabled}')
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)
