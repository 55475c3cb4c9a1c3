"""``retrain add|remove|show NAME PORT [width=1X] [speed=EDR] -- ibportstate ... ROUTE NUMBER``: slows a link.

The narrowest and slowest that any fault asks for apply. The last undo enables exactly what was enabled before.
"""

from __future__ import annotations

import re

from ..folder import Folder
from ..steps import StepError, must
from .layers import Layers, split_command

# Each width's bit, and each speed's lane rate as smpquery prints it, with its bit in `speed` or `espeed`.
_WIDTHS = {"1X": 1, "2X": 16, "4X": 2, "8X": 4, "12X": 8}
_BASIC = {"SDR": ("2.5", 1), "DDR": ("5.0", 2), "QDR": ("10.0", 4)}
_EXTENDED = {"FDR": ("14.0625", 1), "EDR": ("25.78125", 2), "HDR": ("53.125", 4), "NDR": ("106.25", 8)}
_SPEEDS = {**_BASIC, **_EXTENDED}
_NO_EXTENDED = 30


class Link:
    def __init__(self, ibportstate: list[str]) -> None:
        *options, route, number = [re.sub(r"(^|/)ibportstate$", r"\1smpquery", word) for word in ibportstate]
        read = dict(re.findall(r"(?m)^(\w+):\.*(.*)$", must([*options, "-x", "portinfo", route, number])))

        def speeds(field: str, among: dict[str, tuple[str, int]]) -> list[str]:
            return [name for name, (lane, _) in among.items() if lane in read.get(field, "").split()]

        extended = sum(_EXTENDED[name][1] for name in speeds("LinkSpeedExtEnabled", _EXTENDED))
        self.is_up = read["PhysLinkState"] == "LinkUp" and read["LinkState"] != "Down"
        self.active = {
            "width": read["LinkWidthActive"],
            "speed": [*speeds("LinkSpeedExtActive", _EXTENDED), *speeds("LinkSpeedActive", _BASIC), "unknown"][0],
        }
        self.enabled = {
            "width": sum(bit for name, bit in _WIDTHS.items() if name in read["LinkWidthEnabled"].split()),
            "speed": sum(_BASIC[name][1] for name in speeds("LinkSpeedEnabled", _BASIC)),
            "espeed": extended or _NO_EXTENDED,
        }


def _wanted(layers: Layers) -> tuple[dict[str, str], dict[str, int]]:
    """What must be active, and what to enable for that."""
    active, enabled = dict(layers.prior["active"]), dict(layers.prior["enabled"])
    for key, order in [("width", list(_WIDTHS)), ("speed", list(_SPEEDS))]:
        least = min(layers.values(key), key=order.index, default=active[key])
        if least == active[key]:
            continue
        if active[key] not in order or order.index(least) > order.index(active[key]):
            raise StepError(f"the link's {key} is {active[key]}, which cannot be lowered to {least}")
        active[key] = least
        if key == "width":
            enabled["width"] = _WIDTHS[least]
        elif least in _EXTENDED:
            enabled["espeed"] = _EXTENDED[least][1]
        else:
            enabled.update(espeed=_NO_EXTENDED, speed=2 * _BASIC[least][1] - 1)
    return active, enabled


def _show(layers: Layers, link: Link) -> None:
    if not link.is_up:
        raise StepError("the link is not up")
    if layers.prior and (link.active, link.enabled) != _wanted(layers):
        raise StepError(f"the link is {link.active['width']} {link.active['speed']}, with {link.enabled} enabled")
    if layers.prior and not layers.settings:
        layers.prior = None
        layers.save()


def main(folder: Folder, verb: str, name: str, port: str, *words: str) -> None:
    settings, ibportstate = split_command(words)
    with Layers(folder, f"retrain {port}").turn() as layers:
        link = Link(ibportstate)
        if verb == "show":
            _show(layers, link)
            print(layers.verdict(name))
            return
        if verb == "add":
            layers.prior = layers.prior or {"active": link.active, "enabled": link.enabled}
        layers.change(verb, name, settings)
        if not layers.prior:
            return
        active, enabled = _wanted(layers)
        changes = [word for key, mask in enabled.items() if mask != link.enabled[key] for word in (key, str(mask))]
        # A link that is training already is left to it.
        if changes or (link.is_up and link.active != active):
            must([*ibportstate, *changes, "reset"])
