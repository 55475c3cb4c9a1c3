"""Links that are down or flapping, and the dead nodes that they add up to."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ibtestbed.diagnosis.cases import FLAP_WINDOW_S
from ibtestbed.diagnosis.findings import Finding, Link, whole_nodes
from ibtestbed.fabric.sweep import UNKNOWN, Reading
from ibtestbed.fabric.topology import Port, Topology

DOWNED = "link_downed_counter"
_SETTLE_S = 0.2  # A switch's cables do not all go at once, and a link that retrains is down for a moment.
_SILENT_S = 1.0
_RETRAINING_S = 1.0


def is_down(topology: Topology, link: Link, readings: Mapping[Port, Reading]) -> bool:
    """A port that has never had a link is only spare. With no counter to tell, a switch's is taken to be."""
    ends = [readings[end] for end in link if end in readings and readings[end].state != UNKNOWN]
    if all(end.is_up for end in ends):
        return False
    node = topology.by_name.get(link[0].node)
    if len(link) == 1 and ends[0].is_unused and not ends[0].counters.get(DOWNED):
        return False
    if len(link) > 1 or ends[0].state != "Down" or ends[0].physical == "Disabled":
        return True
    return bool(ends[0].counters.get(DOWNED, not node or node.kind != "switch"))


def outages(topology: Topology, down: Mapping[Link, str], unseen: set[Link]) -> Iterator[Finding]:
    """``down`` has the evidence for each."""
    yield from (Finding.at("link_down", link, evidence) for link, evidence in down.items())
    for name, is_switch, cables in whole_nodes(topology, down, unseen):
        ports = frozenset(end for cable in cables for end in cable)
        yield Finding(
            "switch_down" if is_switch else "node_down", (name,), f"all {len(cables)} of its cables are down", ports
        )


def states(link: Link, readings: Mapping[Port, Reading]) -> str:
    ends = ((end, readings[end]) for end in link if end in readings and readings[end].state != UNKNOWN)
    return ", ".join(f"{end} is {'/'.join(filter(None, [own.state, own.physical]))}" for end, own in ends)


@dataclass
class _History:
    down_since: float | None = None
    silent_since: float | None = None
    seen: int = 0  # Drops that a sweep saw,
    counted: dict[Port, int] = field(default_factory=dict)  # and that each end counted.
    drops: deque[float] = field(default_factory=lambda: deque(maxlen=256))
    told: int = 0
    is_reported: bool = False  # Its last drop.
    retrained_at: float = 0.0


class OutageWatch:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._links: dict[Link, _History] = {}  # Only those with something to remember.
        self.disturbed_at: dict[Link, float] = {}

    def see(
        self,
        t: float,
        readings: Mapping[Port, Reading],
        unwell: set[Link],
        downed: Mapping[Link, Mapping[Port, int]],
        retrained: set[Link],
    ) -> Iterator[Finding]:
        """``unwell`` are those with an end that is not up, and ``downed`` has what each end has just counted."""
        down: dict[Link, str] = {}
        flapping: dict[Link, str] = {}
        silent: dict[str, list[Link]] = {}
        unseen = set()
        for link in {*unwell, *downed, *retrained, *self._links}:
            history = self._links.setdefault(link, _History())
            is_out = link in unwell and is_down(self._topology, link, readings)
            lost = [end for end in link if end in readings and readings[end].state == UNKNOWN]
            self._note(t, history, is_out, len(lost) == len(link), downed.get(link, {}), link in retrained)
            is_silent = len(lost) == 1 and not is_out and (len(link) == 2 or link[0] in self._topology.host_of)
            history.silent_since = (history.silent_since or t) if is_silent else None
            if is_out or link in downed or link in retrained:
                self.disturbed_at[link] = t
            if len(lost) == len(link) or (is_out and t < (history.down_since or t) + _SETTLE_S):
                unseen.add(link)
            if len(history.drops) > 1 and t >= history.drops[1] + _SETTLE_S:
                flapping[link] = f"it went down {len(history.drops)} times in {t - history.drops[0]:.0f} s"
            elif is_out and link not in unseen:
                down[link] = states(link, readings)
                history.is_reported = True
            elif history.drops and not history.is_reported and t >= history.drops[-1] + _SETTLE_S:
                down[link], history.is_reported = "it went down, and is up again", True
            if history.silent_since and t >= history.silent_since + _SILENT_S:
                silent.setdefault(lost[0].node, []).append(link)
            if not (is_out or lost or history.drops or t < history.retrained_at + _RETRAINING_S):
                del self._links[link]
        yield from outages(self._topology, down, unseen)
        yield from (Finding.at("link_flap", link, evidence) for link, evidence in flapping.items())
        for name, _, cables in whole_nodes(self._topology, flapping, unseen):
            evidence = next(flapping[cable] for cable in cables if cable in flapping).replace("it ", "its cables ", 1)
            yield Finding("link_flap", (name,), evidence, frozenset(end for cable in cables for end in cable))
        for name, links in silent.items():
            kind = "switch_down" if self._topology.is_switch(name) else "node_down"
            yield Finding(kind, (name,), "it does not answer", frozenset(end for link in links for end in link))

    def _note(
        self, t: float, history: _History, is_out: bool, is_unseen: bool, downed: Mapping[Port, int], is_retrained: bool
    ) -> None:
        """A drop may be seen, or counted at one end, or at the other only once the link is back. It is one drop."""
        if is_out and history.down_since is None:
            history.seen += 1
        if not is_unseen:
            history.down_since = (history.down_since or t) if is_out else None
        for end, count in downed.items():
            history.counted[end] = history.counted.get(end, 0) + count
        total = max([history.seen, *history.counted.values()])
        history.drops.extend([t] * min(total - history.told, 256))
        history.is_reported &= total == history.told
        history.told = total
        history.retrained_at = t if is_retrained else history.retrained_at
        while history.drops and (history.drops[0] < t - FLAP_WINDOW_S or t < history.retrained_at + _RETRAINING_S):
            history.drops.popleft()
