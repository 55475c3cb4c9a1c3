"""The two halves of an RC queue pair. They are told the time, and touch no socket. Counters have mlx5's names."""

import struct
from collections import Counter, deque

HEADER = struct.Struct("!BHI")  # The kind, the life of the queue pair, and the packet's sequence number.
# An answer's number is that of the first packet which has yet to come.
MIDDLE, ASKING, LAST, ACK, NAK = range(5)
WINDOW = 32  # In flight at once: 5 microseconds of a 200 Gb/s link.
_ASK_EVERY = 8


class RetriesExceededError(Exception):
    pass


class Requester:
    def __init__(self, interval_s: float, retry_count: int, payload_bytes: int, counters: Counter[str]) -> None:
        self._interval_s = interval_s
        self._retry_count = self._retries_left = retry_count
        self._payload_bytes = payload_bytes
        self._counters = counters
        self._life = 0
        self._packets = deque[bytes]()  # From the first that has not been acknowledged.
        self._first = self._next = 0
        self.completed = 0  # Messages.
        self.deadline: float | None = None

    def post(self, message: bytes) -> None:
        for start in range(0, len(message), self._payload_bytes):
            number, end = self._first + len(self._packets), start + self._payload_bytes
            kind = LAST if end >= len(message) else MIDDLE if (number + 1) % _ASK_EVERY else ASKING
            self._packets.append(HEADER.pack(kind, self._life, number) + message[start:end])

    def due(self) -> bytes | None:
        """The packet to send next, if the window has room."""
        ahead = self._next - self._first
        return self._packets[ahead] if ahead < min(WINDOW, len(self._packets)) else None

    def sent(self, now: float) -> None:
        self._next += 1
        self._counters["sent_pkts"] += 1
        self.deadline = self.deadline or now + self._interval_s

    def hear(self, kind: int, life: int, number: int, now: float) -> None:
        if life != self._life or number < self._first:
            return
        if number > self._first:
            self.completed += sum(self._packets.popleft()[0] == LAST for _ in range(number - self._first))
            self._first, self._next = number, max(number, self._next)
            self._retries_left = self._retry_count
            self.deadline = now + self._interval_s if self._next > number else None
        if kind == NAK:
            self._go_back("packet_seq_err")

    def watch(self, now: float) -> None:
        if self.deadline and now >= self.deadline:
            self._go_back("local_ack_timeout_err")

    def _go_back(self, why: str) -> None:
        """With no retry left, what it held is dropped, and it starts a new life for the connections to come."""
        self._counters[why] += 1
        self._next, self.deadline = self._first, None
        self._retries_left -= 1
        if self._retries_left < 0:
            self._counters["req_transport_retries_exceeded"] += 1
            self._packets.clear()
            self._life, self._first, self._next = (self._life + 1) % 2**16, 0, 0
            self._retries_left = self._retry_count
            raise RetriesExceededError


class Responder:
    """It keeps nothing that comes after a gap, and speaks of each gap once."""

    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._life = self._expected = 0
        self._parts: list[bytes] = []
        self._has_told = False

    def hear(self, kind: int, life: int, number: int, payload: bytes) -> tuple[bytes | None, bytes | None]:
        """The answer to send, and the message that is now whole."""
        if life != self._life:
            self._life, self._expected, self._parts, self._has_told = life, 0, [], False
        self._counters["rcvd_pkts"] += 1
        message = None
        if number > self._expected:
            self._counters["out_of_sequence"] += 1
            had_told, self._has_told = self._has_told, True
            return None if had_told else HEADER.pack(NAK, life, self._expected), None
        if number < self._expected:
            self._counters["duplicate_request"] += 1
        else:
            self._expected, self._has_told = number + 1, False
            self._parts.append(payload)
            if kind == LAST:
                message, self._parts = b"".join(self._parts), []
        return None if kind == MIDDLE else HEADER.pack(ACK, life, self._expected), message
