"""The lock that keeps two campaigns off one node, whoever runs them.

It is a name among the abstract Unix sockets: any user can take it, it needs no shared folder, and it is free the
moment its holder dies. Nothing listens on it. A second name, which ``/proc/net/unix`` shows, says who holds it.
"""

from __future__ import annotations

import re
import socket
from pathlib import Path

_NAME = "ibtestbed-campaign"


def take(user: str) -> list[socket.socket] | None:
    """The sockets to keep open. None if the node is taken."""
    held = [socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)]
    try:
        held[0].bind(f"\0{_NAME}")
        held[1].bind(f"\0{_NAME}-of-{user[:60]}")
    except OSError:
        for each in held:
            each.close()
        return None
    return held


def holder(sockets: str | None = None) -> str | None:
    """Who has the node, by its table of Unix sockets."""
    table = Path("/proc/net/unix").read_text(errors="replace") if sockets is None else sockets
    found = re.search(rf"@{_NAME}-of-(\S+)", table)
    return found[1] if found else None
