"""How long the switches' queues would have made the ports that feed them wait, on a fabric with credits."""

from collections.abc import Mapping
from typing import NamedTuple

from ibtestbed.fabric.topology import Port
from ibtestbed.labs.emulation import layout

_FULL_BYTES = 2 * layout.MTU  # A longer queue has used up its credits. TCP keeps only a few packets in one.
_NEARLY_ALL = 0.85
_FEEDING = 0.1  # A port feeds a full one if it receives this share of what that one sends.


class Load(NamedTuple):
    """What a switch's port did since the last look, and what is in its queue now."""

    received_bytes: int
    sent_bytes: int
    queued_bytes: int
    most_received_bytes: float  # What the far end of its cable could have sent in that time.
    most_sent_bytes: float


def waited_shares(loads: Mapping[Port, Load]) -> dict[Port, float]:
    """For each switch's port, the share of the time for which it held back the far end of its cable."""
    shares: dict[Port, float] = {}
    for full, load in loads.items():
        if load.queued_bytes <= _FULL_BYTES:
            continue
        feeders = {
            port: own
            for port, own in loads.items()
            if port.node == full.node and port != full and own.received_bytes > _FEEDING * load.sent_bytes
        }
        has_stood = load.sent_bytes >= _NEARLY_ALL * load.most_sent_bytes
        is_bottleneck = has_stood and any(_could_bring_more(own, load) for own in feeders.values())
        # Any other queue is one burst, which holds ports back for as long as it takes to send.
        share = 1.0 if is_bottleneck else min(1.0, load.queued_bytes / load.most_sent_bytes)
        for port in feeders:
            shares[port] = max(share, shares.get(port, 0.0))
    return shares


def _could_bring_more(feeder: Load, full: Load) -> bool:
    """Whether a feeder shares the full port with another, or has a faster cable than that port.

    If none does, each brings all that the full port sends. A burst's queue then stands, and yet nothing waits.
    """
    return feeder.received_bytes < _NEARLY_ALL * full.sent_bytes or feeder.most_received_bytes > full.most_sent_bytes
