"""Which interfaces a rank's TCP connections really use, as the kernel has it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from . import steps

_END = r"\[?(?:::ffff:)?([\da-f.:]+?)\]?(?:%\S+?)?:(\d+)"
_CONNECTION = re.compile(rf"(?m)^\d+ +\d+ +{_END} +{_END} +(users:.*)$")


def between_hosts(pids: Collection[int], rendezvous_port: int) -> list[dict[str, Any]]:
    listing = steps.run(
        [
            "nice",
            "ss",
            "--no-header",
            "--tcp",
            "--numeric",
            "--info",
            "--processes",
            "--oneline",
            "state",
            "established",
        ]
    )[1]
    totals: Counter[tuple[str, str]] = Counter()
    for address, port, peer, peer_port, rest in _CONNECTION.findall(listing):
        is_ours = any(int(pid) in pids for pid in re.findall(r"pid=(\d+)", rest))
        if is_ours and address != peer and str(rendezvous_port) not in (port, peer_port):
            totals[address, peer] += sum(map(int, re.findall(r"bytes_(?:acked|received):(\d+)", rest)))
    if not totals:
        return []
    code, addresses = steps.run(["ip", "-json", "address"])
    links = [] if code else json.loads(addresses)
    interfaces = {each.get("local"): link["ifname"] for link in links for each in link.get("addr_info", ())}
    return [
        {"interface": interfaces[address], "address": address, "peer": peer, "bytes": count}
        for (address, peer), count in sorted(totals.items())
        if address in interfaces and peer not in interfaces
    ]
