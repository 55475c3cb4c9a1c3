"""Makes a topology of a listing: matches hosts to adapters by GUID, and gives each node a short, unique name."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ibtestbed.fabric.listing import Listed, Listing
from ibtestbed.fabric.rates import gigabits
from ibtestbed.fabric.status import LocalPort
from ibtestbed.fabric.topology import Cable, Node, Port, Topology

FACTORY = "Mellanox Technologies"  # It ends the description of a node that nobody has named.
# Words that mean something else in a target, or to Ansible.
_RESERVED = re.compile(r"busiest|rail|all|localhost|0x[0-9a-f]+|", re.IGNORECASE)
_NAMED = re.compile(r'(0[xX][0-9a-fA-F]{1,16}|[1-9][0-9]{0,19})\s++(?:"([^"]++)"\s*+|([^"#]++))(?:#.*)?')


def parse_name_map(text: str) -> tuple[dict[int, str], list[tuple[int, str]]]:
    """A node-name map's names by GUID, and the lines that cannot be read, with their numbers."""
    names, unreadable = {}, []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if match := _NAMED.fullmatch(line):
            names[int(match[1], 0)] = match[2] or match[3].strip()
        elif line and not line.startswith("#"):
            unreadable.append((number, line))
    return names, unreadable


def make_topology(listing: Listing, hosts: Mapping[str, Sequence[LocalPort]], chosen: Mapping[int, str]) -> Topology:
    """``chosen`` has the user's names for nodes, by GUID. No host has a role yet."""
    nodes = {guid: replace(node, port_guids=dict(node.port_guids)) for guid, node in listing.nodes.items()}
    owners = {port_guid: guid for guid, node in nodes.items() for port_guid in node.port_guids.values()}
    names, devices, own_ends = dict(chosen), {}, {}
    for host, ports in hosts.items():
        own_ends[host] = [(owners.get(port.guid, port.node_guid), port.number) for port in ports]
        several = len({port.device for port in ports}) > 1
        for port, (guid, number) in zip(ports, own_ends[host], strict=True):
            node = nodes.setdefault(guid, Listed(False, ""))  # An adapter with no link is in no listing.
            node.port_count, node.port_guids[number] = max(node.port_count, number), port.guid
            names[guid], devices[guid] = f"{host}/{port.device}" if several else host, port.device
    names |= _from_descriptions({g: n for g, n in nodes.items() if g not in names}, {*hosts, *names.values()})
    rates = {}
    for ends, rate in listing.cables.items():
        a, b = sorted((not nodes[guid].is_switch, Port(names[guid], number)) for guid, number in ends)
        rates[Cable(a[1], b[1])] = rate
    return Topology(
        name="discovered",
        nodes=tuple(
            Node(
                names[g],
                "switch" if n.is_switch else "adapter",
                g,
                n.port_count,
                devices.get(g),
                n.port_guids,
                n.description,
                n.model,
            )
            for g, n in sorted(nodes.items())
        ),
        cables=tuple(sorted(rates)),
        compute=(),
        subnet_managers=(),
        rate_gbps=max(map(gigabits, rates.values()), default=0.0),
        host_ports={host: tuple(Port(names[guid], number) for guid, number in ends) for host, ends in own_ends.items()},
        rates={str(cable.a): rate for cable, rate in rates.items()},
    )


def updated(known: Topology, text: str, name_map: str) -> Topology:
    """With what a new listing adds or changes. Names stay, and so does a cable that is down."""
    listing = Listing()
    for node in known.nodes:
        listing.nodes[node.guid] = Listed(
            node.kind == "switch", node.description, node.port_count, dict(node.port_guids), node.model
        )
    for cable in known.cables:
        one, other = ((known.by_name[end.node].guid, end.number) for end in cable)
        listing.join(one, other, known.rate(cable))
    listing.read(text)
    before = {guid: node.description for guid, node in listing.nodes.items()}
    listing.rename(parse_name_map(name_map)[0])
    own = {port.node for port in known.host_of}
    kept = {n.guid: n.name for n in known.nodes if n.name in own or listing.nodes[n.guid].description == before[n.guid]}
    found = make_topology(listing, {}, kept)
    devices = {node.guid: node.device for node in known.nodes}
    nodes = tuple(replace(node, device=devices.get(node.guid)) for node in found.nodes)
    return replace(known, nodes=nodes, cables=found.cables, rates=found.rates, rate_gbps=found.rate_gbps)


def short_name(description: str, is_switch: bool = False) -> str:
    """For a node whose neighbours are not known."""
    return _suggestions(Listed(is_switch, description))[0 if description.startswith("MF0;") else -1]


def _from_descriptions(nodes: Mapping[int, Listed], taken: set[str]) -> dict[int, str]:
    """Anyone on the fabric can set a description, so one that is taken or shared yields to the GUID."""
    options = {guid: _suggestions(node) for guid, node in nodes.items()}
    uses = Counter(name for suggestions in options.values() for name in set(suggestions))

    def is_free(name: str) -> bool:
        head = name.partition("/")[0]
        return uses[name] == 1 and head not in taken and not _RESERVED.fullmatch(head)

    return {
        guid: next(filter(is_free, suggestions), f"{guid:#018x}" if guid >= 0 else f"lid-{-guid}")
        for guid, suggestions in options.items()
    }


def _suggestions(node: Listed) -> list[str]:
    words = node.description.split()
    if managed := re.fullmatch(r"MF0;(.+?):[^/]*/(.*)", node.description):  # MF0;NAME:MODEL/SLOT
        return [_word(managed[1]), _word(f"{managed[1]}-{managed[2]}")]
    if not node.is_switch and len(words) == 2:  # HOST DEVICE
        return [_word(words[0]), "/".join(map(_word, words))]
    return [_word(node.description)]


def _word(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[:60].strip("-.")
