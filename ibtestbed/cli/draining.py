"""The commands that take a switch or a cable out of service, and put it back."""

from typing import Annotated

import typer

from ibtestbed.cli.output import out, some
from ibtestbed.cli.venue import Venue
from ibtestbed.cli.watching import Collector, looking
from ibtestbed.cli.where import LabKind, Where, with_lab_options
from ibtestbed.errors import InputError, LabError
from ibtestbed.fabric.drains import needs_weights
from ibtestbed.labs.lab import Lab
from ibtestbed.labs.twin import lifecycle

_HELP = "A switch, or a cable by one of its ends, such as leaf1:5."


def _lab(where: Where, venue: Venue) -> Lab:
    if where.kind != LabKind.TWIN:
        return venue.lab
    if not (lab := lifecycle.find_awake()):
        raise InputError("No lab is up, so there is no traffic to move. For a cluster, give -i.")
    return lab


@with_lab_options
def drain(where: Where, target: Annotated[str | None, typer.Argument(help=_HELP)] = None) -> None:
    """Move traffic off a switch or a cable, and confirm that from the counters. With no target, list the drained."""
    from ibtestbed.engine.drain import Drains

    venue = Venue(where)
    drains = Drains(_lab(where, venue))
    if target is None:
        out.print("\n".join(map(str, sorted(drains.drained()))) or "Nothing is drained.")
        return
    cables = drains.cables(target)
    with looking(where, venue, False, None, None) as (lookout, method):
        if method == Collector.SYSFS:
            raise LabError("A drain is confirmed from the switches' counters, which need root or a sudoers rule.")
        result = drains.drain(target, lookout)
    before, after, elsewhere = (f"{rate / 1e6:.2f} MB/s" for rate in (result.before, result.after, result.elsewhere))
    out.print(f"Drained: {some(list(map(str, cables)))}.")
    out.print(f"The busiest of them fell from {before} to {after}, while the hosts' busiest cable carries {elsewhere}.")
    out.print(f"It can be switched off. `ibtestbed undrain {target}` puts it back in service.")


@with_lab_options
def undrain(where: Where, target: Annotated[str, typer.Argument(help=_HELP)]) -> None:
    """Let traffic back onto what was drained. A host's cable that has been down is first held down."""
    from ibtestbed.engine.drain import Drains

    lab = _lab(where, Venue(where))
    drains = Drains(lab)
    cables = drains.cables(target)
    drains.undrain(target)
    if left := sorted(drains.drained().intersection(cables)):
        out.print(f"These are still drained, as another target or by a campaign: {some(list(map(str, left)))}.")
        raise typer.Exit(1)
    out.print(f"{target} is back in service.")
    if needs_weights(lab.topology, cables) and where.kind != LabKind.TWIN:
        out.print("OpenSM spreads its routes over it again when a link next comes up, or when OpenSM is restarted.")
