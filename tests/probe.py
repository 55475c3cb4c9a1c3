"""Measures the way from one of the twin's hosts to another. It runs inside the twin, with a socket on each host."""

import ctypes
import json
import os
import select
import socket
import struct
import sys
import threading
import time


def socket_on(host, kind):
    assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{host}", os.O_RDONLY), 0) == 0
    return socket.socket(type=kind)


def datagrams(source, to, address, count, size, gap_s):
    """The delay of each in seconds, by the kernel's stamp, or None if it was lost."""
    sender, receiver = socket_on(source, socket.SOCK_DGRAM), socket_on(to, socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, 35, 1)  # SO_TIMESTAMPNS
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
    receiver.bind((address, 0))
    delays = [None] * int(count)

    def receive(patience_s, until=None):
        while select.select([receiver], [], [], max(0, until - time.time()) if until else patience_s)[0]:
            data, ((_, _, stamp),), _, _ = receiver.recvmsg(16, 64)
            (number, sent), (seconds, nanoseconds) = struct.unpack("qd", data), struct.unpack("qq", stamp)
            delays[number] = seconds + nanoseconds / 1e9 - sent

    for number in range(int(count)):
        sender.sendto(struct.pack("qd", number, time.time()).ljust(int(size)), receiver.getsockname())
        receive(0, time.time() + float(gap_s))
    receive(0.3)
    return delays


def stream(source, to, address, seconds):
    """Megabits a second, once the shapers' bursts are spent."""
    sender, listener = socket_on(source, socket.SOCK_STREAM), socket_on(to, socket.SOCK_STREAM)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    listener.bind((address, 0))
    listener.listen()
    sender.connect(listener.getsockname())
    threading.Thread(target=sender.sendall, args=(bytes(1 << 26),), daemon=True).start()
    link = listener.accept()[0]
    link.recv(1 << 17, socket.MSG_WAITALL)
    began, size = time.monotonic(), 0
    while time.monotonic() < began + float(seconds):
        size += len(link.recv(1 << 20))
    return 8e-6 * size / (time.monotonic() - began)


if __name__ == "__main__":
    what, source, to, rail, *rest = sys.argv[1:]
    print(json.dumps(globals()[what](source, to, socket.gethostbyname(f"{to}-ib{int(rail) - 1}"), *rest)), flush=True)
    os._exit(0)
