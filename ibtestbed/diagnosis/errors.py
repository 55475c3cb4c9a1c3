"""What the error counters say."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping

from ibtestbed.diagnosis.findings import Finding, Link
from ibtestbed.fabric.topology import Port

COUNTERS = {
    "bit_errors": (
        "symbol_error_counter",
        "port_rcv_errors",
        "link_error_recovery_counter",
        "local_link_integrity_errors",
    ),
    "pkey_mismatch": ("port_rcv_constraint_errors", "port_xmit_constraint_errors"),
    "discards": ("port_xmit_discards", "excessive_buffer_overrun_errors"),
}
# The standard allows a stray error now and then. So it takes this many within the window, or this many in all.
_LEAST_RISE, _WINDOW_S, LEAST_TOTAL = 3, 60.0, 10
_GAPS = 5

Gains = Mapping[Port, Mapping[str, int]]


def errors(link: Link, gains: Gains, least: int, verb: str) -> Iterator[Finding]:
    for kind, names in COUNTERS.items():
        counts = {(port, name): own[name] for port, own in gains.items() for name in names if own.get(name)}
        if sum(counts.values()) >= least:
            evidence = ", ".join(f"{name} {verb} {count:,} at {port}" for (port, name), count in counts.items())
            yield Finding.at(kind, link, evidence)


def saturation(port: Port, names: tuple[str, ...]) -> Finding:
    return Finding.at("saturated_counter", (port,), f"stuck at the maximum: {', '.join(names)}")


class ErrorWatch:
    def __init__(self) -> None:
        self._rises: dict[Link, deque[tuple[float, Gains]]] = {}

    def see(self, t: float, rises: Mapping[Link, Gains]) -> Iterator[Finding]:
        for link, gains in rises.items():
            self._rises.setdefault(link, deque(maxlen=100)).append((t, gains))
        for link, history in list(self._rises.items()):
            while history and history[0][0] < t - _WINDOW_S:
                history.popleft()
            if not history:
                del self._rises[link]
                continue
            # They have stopped if none has come for several of their usual gaps.
            if t > history[-1][0] + _GAPS * (history[-1][0] - history[0][0]) / len(history):
                continue
            totals = {port: Counter[str]() for port in link}
            for _, gains in history:
                for port, own in gains.items():
                    totals[port].update(own)
            yield from errors(link, totals, _LEAST_RISE, "rose by")
