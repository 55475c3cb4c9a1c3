"""What every workload needs, with or without PyTorch: a way to report, a way to refuse, and its own address."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys
import time
from typing import NoReturn

import reporter

_SIOCGIFADDR = 0x8915


def report(**values: object) -> None:
    """Each line carries its own time, so the testbed need not take a core from the job to read it at once."""
    reporter.report(**values, clock_s=round(time.monotonic(), 6))


def refuse(message: str) -> NoReturn:
    """Exit for a mistake in the settings or the data, with argparse's code."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(2)


def in_one_line(error: object) -> str:
    return " ".join(str(error).split())[:300]


def own_address() -> str:
    """This rank's address on the fabric."""
    if not (interface := os.environ.get("IBTESTBED_INTERFACE") or os.environ.get("GLOO_SOCKET_IFNAME")):
        return socket.gethostbyname(socket.gethostname())
    with socket.socket() as any_socket:
        return socket.inet_ntoa(fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("40s", interface.encode()))[20:24])
