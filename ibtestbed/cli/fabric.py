"""The command that shows a fabric, with the names that targets use."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from ibtestbed.cli.output import out
from ibtestbed.cli.where import LabKind, Where, with_lab_options
from ibtestbed.errors import InputError, refuse
from ibtestbed.fabric.builtin import DEFAULT, TOPOLOGIES
from ibtestbed.fabric.listing import Listing
from ibtestbed.fabric.naming import make_topology
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Cable, Node, Topology
from ibtestbed.labs.twin.netfile import RATE

_LARGEST_BYTES = 64 << 20


@with_lab_options
def fabric(
    where: Where,
    source: Annotated[Path | None, typer.Option("--from", help="A saved ibnetdiscover listing.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the switches, adapters and cables, and which cables faults may touch."""
    scope = None
    if source:
        topology, rates = make_topology(_read(source), {}, {})
    elif where.kind == LabKind.TWIN:
        topology, rates = TOPOLOGIES[DEFAULT], dict.fromkeys(TOPOLOGIES[DEFAULT].cables, RATE)
    else:
        lab = where.cluster().lab()
        refuse({} if lab.topology.cables else lab.scope.powerless)
        topology, rates, scope = lab.topology, dict(lab.rates), lab.scope
    if as_json:
        out.print(json.dumps(_as_data(topology, rates), indent=2))
    else:
        _print(topology, rates, scope)


def _read(source: Path) -> Listing:
    try:
        with source.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}.") from None
    if len(content) > _LARGEST_BYTES:
        raise InputError(f"{source} is larger than {_LARGEST_BYTES >> 20} MiB, the most for a listing.")
    listing = Listing()
    listing.read(content.decode("utf-8-sig", errors="replace"))
    if not listing.nodes:
        raise InputError(f"{source} lists no node. It should hold the output of `ibnetdiscover`, as UTF-8 text.")
    return listing


def _as_data(topology: Topology, rates: Mapping[Cable, str]) -> dict[str, object]:
    def describe(node: Node) -> dict[str, object]:
        return {"name": node.name, "guid": f"{node.guid:#018x}", "description": node.description}

    return {
        "switches": list(map(describe, topology.switches)),
        "adapters": list(map(describe, topology.adapters)),
        "cables": [{"a": str(cable.a), "b": str(cable.b), "rate": rates[cable]} for cable in topology.cables],
    }


def _print(topology: Topology, rates: Mapping[Cable, str], scope: Scope | None) -> None:
    for title, nodes in [("Switches", topology.switches), ("Adapters", topology.adapters)]:
        out.print(f"{title}: {len(nodes)}")
        for node in sorted(nodes, key=lambda node: node.name):
            description = "".join(filter(str.isprintable, node.description))
            out.print(f"  {node.name:<24} {node.guid:#018x}  {description}".rstrip())
    out.print(f"Cables: {len(topology.cables)}")
    for cable in topology.cables:
        allowed = scope and any(map(scope.may_change, cable)) and cable not in scope.lifelines
        out.print(f"  {cable!s:<48} {rates[cable]}{'  faults allowed' if allowed else ''}")
    if scope and scope.aliases:
        out.print(f"In a campaign: {', '.join(f'{alias} is {host}' for alias, host in scope.aliases.items())}")
