"""One host's queue pairs, one to each of the job's other hosts.

It says `ready`, and answers each line on stdin with JSON: its counters, its completed messages, and when a queue pair
failed under a connection. It ends with its stdin, and its interface with it.
"""

import argparse
import contextlib
import fcntl
import json
import os
import select
import socket
import struct
import sys
import time
from collections import Counter
from pathlib import Path

from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.programs import batch
from ibtestbed.labs.twin.verbs import queuepair, segments

_UDP_PORT = 4791
_PAYLOAD_BYTES = layout.MTU - 28 - queuepair.HEADER.size  # Less IP's and UDP's headers too.
_TUNSETIFF, _TUN_WITH_NO_HEADER = 0x400454CA, 0x1001
_MESSAGE_PACKETS = 15
_ESTABLISHED = "01"


def _inner(address: str) -> str:
    return f"10.{layout.VERBS_NETWORK}.{address.split('.', 2)[2]}"


class Peer:
    def __init__(self, address: str, tunnel: int, options: argparse.Namespace, counters: Counter[str]) -> None:
        self.address = address
        self.inner = socket.inet_aton(_inner(address))
        self.wire = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        for option, value in [(socket.SO_REUSEADDR, 1), (socket.SO_SNDBUF, 1 << 20), (socket.SO_RCVBUF, 1 << 20)]:
            self.wire.setsockopt(socket.SOL_SOCKET, option, value)
        self.wire.bind((options.address, _UDP_PORT))
        self.wire.connect((address, _UDP_PORT))
        self.requester = queuepair.Requester(options.interval, options.retries, _PAYLOAD_BYTES, counters)
        self.is_blocked = False
        self.failed_at: list[float] = []
        self._responder = queuepair.Responder(counters)
        self._tunnel = tunnel
        self._latest: dict[bytes, bytes] = {}  # Each connection's last segment.
        self._broken: set[bytes] = set()

    def post(self, packet: bytes) -> None:
        if segments.is_tcp(packet):
            connection, flags = segments.ports(packet), segments.flags(packet)
            if flags & segments.SYN:
                self._broken.discard(connection)
                packet = segments.without_sack(packet)
            if flags & segments.RST:
                self._latest.pop(connection, None)
            elif connection in self._broken:  # The first reset had a stale number.
                os.write(self._tunnel, segments.reset(packet))
                return
            else:
                self._latest[connection] = packet[:40]
        self.requester.post(packet)

    def listen(self) -> None:
        with contextlib.suppress(OSError):  # There are no more.
            while packet := self.wire.recv(1 << 16):
                kind, life, number = queuepair.HEADER.unpack_from(packet)
                if kind in (queuepair.ACK, queuepair.NAK):
                    self.requester.hear(kind, life, number, time.monotonic())
                    continue
                answer, message = self._responder.hear(kind, life, number, packet[queuepair.HEADER.size :])
                if message:
                    os.write(self._tunnel, message)
                if answer:
                    self.wire.send(answer)

    def work(self, is_readable: bool) -> None:
        """Answers are read before the timer is, so that a wait for a core is not taken for a lost packet."""
        now = time.monotonic()
        try:
            if is_readable or now >= (self.requester.deadline or now + 1):
                self.listen()
            self.requester.watch(now)
        except queuepair.RetriesExceededError:
            self._fail(now)
        self.is_blocked = False
        while packet := self.requester.due():
            try:
                self.wire.send(packet)
            except BlockingIOError:
                self.is_blocked = True
                return
            except OSError:
                pass  # The link is down.
            self.requester.sent(now)

    def _fail(self, now: float) -> None:
        sockets = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
        peer = f"{int.from_bytes(self.inner, sys.byteorder):08X}"
        if any(each[2].startswith(peer) and each[3] == _ESTABLISHED for each in sockets):
            self.failed_at.append(now)
        for connection, packet in self._latest.items():
            self._broken.add(connection)
            os.write(self._tunnel, segments.reset(packet))
        self._latest.clear()


def _open_tunnel(options: argparse.Namespace) -> int:
    try:
        tunnel = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        sys.exit(f"it needs /dev/net/tun: {error.strerror}")
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH", options.interface.encode(), _TUN_WITH_NO_HEADER))
    lines = [
        f"link set {options.interface} mtu {_MESSAGE_PACKETS * _PAYLOAD_BYTES} txqueuelen 10000 up",
        f"address add {_inner(options.address)}/32 dev {options.interface}",
        f"route add 10.{layout.VERBS_NETWORK}.0.0/16 dev {options.interface} rto_min 120s",
    ]
    batch("ip", lines)
    return tunnel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interface")
    parser.add_argument("interval", type=float, help="seconds to wait for an answer")
    parser.add_argument("retries", type=int)
    parser.add_argument("address")
    parser.add_argument("peers", nargs="+")
    options = parser.parse_args()
    tunnel, counters = _open_tunnel(options), Counter[str]()
    peers = [Peer(address, tunnel, options, counters) for address in options.peers]
    by_address = {peer.inner: peer for peer in peers}
    sources = [sys.stdin, tunnel, *(peer.wire for peer in peers)]
    print("ready", flush=True)
    while True:
        wait_s = min(60, *((peer.requester.deadline or float("inf")) - time.monotonic() for peer in peers))
        ready = select.select(sources, [peer.wire for peer in peers if peer.is_blocked], [], max(0, wait_s))[0]
        if tunnel in ready:
            with contextlib.suppress(BlockingIOError):
                while packet := os.read(tunnel, 1 << 16):
                    if peer := by_address.get(segments.destination(packet)):
                        peer.post(packet)
        for peer in peers:
            peer.work(peer.wire in ready)
        if sys.stdin in ready:
            if not sys.stdin.readline():
                return
            failures = sorted((at, peer.address) for peer in peers for at in peer.failed_at)
            completed = sum(peer.requester.completed for peer in peers)
            print(json.dumps({"counters": counters, "completed": completed, "failures": failures}), flush=True)


if __name__ == "__main__":
    main()
