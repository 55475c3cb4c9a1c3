"""``pter SHARE DEVICE PORT -- mlxreg ...``: has an adapter spoil the checksums of a share of the packets that it sends.

The register takes a count of at most 31, and no rate, so it is topped up from the port's own count of packets.
"""

from __future__ import annotations

import re
import time
from pathlib import Path

from ..folder import Folder
from ..steps import StepError, must
from .layers import split_command

_ICRC, _MOST = 1, 31


def main(_: Folder, *words: str) -> None:
    (share, device, port), register = split_command(words)
    able = re.search(r"error_type_cap +\| (0x\w+)", must([*register, "--get"]))
    if not (able and int(able[1], 16) & _ICRC):
        raise StepError(f"{device} cannot corrupt packets")
    counter = Path("/sys/class/infiniband", device, "ports", port, "counters/port_xmit_packets")
    sent, owed = int(counter.read_text()), 0.0
    print("counting", flush=True)
    while True:
        time.sleep(0.1)
        before, sent = sent, int(counter.read_text())
        owed += max(0, sent - before) * float(share)
        if owed > 10 * _MOST:
            print("behind: the port sends too many packets for this rate", flush=True)
        if count := min(int(owed), _MOST):
            must([*register, "--yes", "--set", f"error_type_admin={_ICRC},error_count={count}"])
            owed -= count
