"""The little that the queue pairs must know of the TCP segments that they carry. Linux gives these no IP options."""

import socket
import struct

SYN, RST, _ACK = 0x02, 0x04, 0x10
_TCP = 20  # Where its header starts.
_SACK_PERMITTED, _NO_OPTION = b"\x04\x02", b"\x01\x01"


def is_tcp(packet: bytes) -> bool:
    return packet[9] == socket.IPPROTO_TCP


def destination(packet: bytes) -> bytes:
    return packet[16:20]


def ports(packet: bytes) -> bytes:
    return packet[_TCP : _TCP + 4]


def flags(packet: bytes) -> int:
    return packet[_TCP + 13]


def without_sack(syn: bytes) -> bytes:
    """With SACK, TCP resends its last segment after two round trips, whatever its timer is. The MSS comes first."""
    options = _TCP + 24
    return _signed(syn[:options] + syn[options:].replace(_SACK_PERMITTED, _NO_OPTION, 1))


def reset(packet: bytes) -> bytes:
    """What a peer that had no such connection would answer."""
    own, peer, sequence, acknowledged = struct.unpack_from("!HHII", packet, _TCP)
    numbers = (acknowledged, 0, 0x50, RST) if flags(packet) & _ACK else (0, (sequence + 1) % 2**32, 0x50, RST | _ACK)
    header = struct.pack("!BxH4xBB2x", 0x45, 40, 64, socket.IPPROTO_TCP) + packet[16:20] + packet[12:16]
    header = header[:10] + _checksum(header) + header[12:]
    return _signed(header + struct.pack("!HHIIBB6x", peer, own, *numbers))


def _signed(packet: bytes) -> bytes:
    before, after = packet[: _TCP + 16], packet[_TCP + 18 :]
    addresses = packet[12:20] + struct.pack("!HH", socket.IPPROTO_TCP, len(packet) - _TCP)
    return before + _checksum(addresses + before[_TCP:] + after) + after


def _checksum(words: bytes) -> bytes:
    return (-int.from_bytes(words) % 0xFFFF).to_bytes(2)
