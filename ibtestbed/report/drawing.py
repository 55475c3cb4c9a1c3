"""A picture of a whole fabric, as SVG."""

from collections import Counter

from ibtestbed.fabric.tiers import tiers
from ibtestbed.fabric.topology import Topology
from ibtestbed.report.templating import template

_COLUMN, _TIER, _MARGIN, _LETTER = 14, 170, 30, 6


def draw(topology: Topology) -> str:
    rows = tiers(topology)
    width = max(400, _COLUMN * max(map(len, rows), default=0))
    top, below = (_MARGIN + _LETTER * max(map(len, rows[level] if rows else ()), default=0) for level in (-1, 0))
    places = {
        name: (round(_MARGIN + width * (column + 0.5) / len(row), 1), top + _TIER * (len(rows) - 1 - level))
        for level, row in enumerate(rows)
        for column, name in enumerate(row)
    }
    bundles = Counter((cable.a.node, cable.b.node, topology.rate(cable)) for cable in topology.cables)
    return template("drawing.svg").render(
        topology=topology,
        places=places,
        bottom=set(rows[0] if rows else ()),
        bundles=bundles,
        rates=[rate for rate, _ in Counter(map(topology.rate, topology.cables)).most_common()],
        width=width + 2 * _MARGIN,
        height=top + below + _TIER * (len(rows) - 1),
    )
