"""Reads a host's own ports from the files under ``/sys/class/infiniband``, or from what ``ibstatus`` prints of them."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ibtestbed.fabric.counters import Counts
from ibtestbed.fabric.sweep import Reading

_FILE = re.compile(r"(?m)^(?:\S*/)?([^/\s]+)/ports/(\d+)/([\w/]+):(.*)$")
_IBSTATUS = re.compile(r"(?ms)^\s*Infiniband device '(.*?)' port (\d+) status:(.*?)(?=^\s*Infiniband device|\Z)")
_RATE = re.compile(r"\((\d+)X ?(\w*)\)")
_STATES = {"INIT": "Initialize"}


def parse_ports(text: str, t: float = 0.0) -> dict[tuple[str, int], Reading]:
    """The InfiniBand ports, by device and number. A file is a line ``path:value``, as ``grep -r .`` prints it."""
    files: defaultdict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for device, number, name, value in _FILE.findall(text):
        files[device, int(number)][name] = value.strip()
    for device, number, block in _IBSTATUS.findall(text):
        for name, value in re.findall(r"(?m)^\s*(\w[\w ]*):(.*)$", block):
            files[device, int(number)][name.replace(" ", "_")] = value.strip()
    return {port: _reading(own, t) for port, own in files.items() if own.get("link_layer") != "Ethernet"}


def _reading(files: Mapping[str, str], t: float) -> Reading:
    counts = Counts()
    for path, value in files.items():
        folder, _, name = path.rpartition("/")
        # One that the adapter lacks reads `N/A (no PMA)`. `lifespan` is a setting.
        if folder in ("counters", "hw_counters") and re.fullmatch(r"[0-9]{1,20}", value) and name != "lifespan":
            counts.add(name, int(value))
    state, physical = (files.get(name, "").rpartition(": ")[2] for name in ("state", "phys_state"))
    rate = _RATE.search(files.get("rate", "")) if state != "DOWN" else None
    return Reading(
        t,
        _STATES.get(state, state.capitalize()) or "Active",
        physical,
        f"{rate[1]}x{rate[2] or 'SDR'}" if rate else "",
        counts.values,
        counts.saturated,
    )
