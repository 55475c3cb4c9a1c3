"""What `doctor` has to say of a fabric: what it found, and how much it could judge."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ibtestbed.diagnosis.findings import Finding, causes
from ibtestbed.diagnosis.outages import DOWNED
from ibtestbed.diagnosis.totals import totals
from ibtestbed.fabric.sweep import UNKNOWN, Reading
from ibtestbed.fabric.topology import Port, Topology

_MOST_NAMED = 8


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    past: list[Finding]  # Old errors that are not rising.
    states: int  # The ports whose state was judged,
    counters: int  # those whose error counters were,
    ports: int  # and those with either.
    managers: int
    notes: list[str] = field(default_factory=list)  # What was left out of the judgement, and why.


def of_a_watch(topology: Topology, findings: list[Finding], readings: Mapping[Port, Reading], managers: int) -> Verdict:
    """``findings`` were made while the fabric was watched, and ``readings`` are its last sweep's."""
    others = apart_from(findings, totals(topology, {port: reading.counters for port, reading in readings.items()}))
    silent = [port for port, reading in readings.items() if reading.state == UNKNOWN]
    notes = unused_ports(topology, readings)
    if silent:
        notes.append(f"These ports could not be reached, and were not judged: {listed(silent)}")
    return Verdict(
        # A bad cable goes on counting errors, but a flap may come only once in minutes.
        findings=findings + [each for each in others if each.kind == "link_flap"],
        past=[each for each in others if each.kind != "link_flap"],
        states=len(readings) - len(silent),
        counters=sum(DOWNED in reading.counters for reading in readings.values()),
        ports=len(readings) - len(silent),
        managers=managers,
        notes=notes,
    )


def apart_from(findings: Sequence[Finding], others: Iterable[Finding]) -> list[Finding]:
    """Those of the others that are at no finding's place."""
    ports, places = {port for each in findings for port in each.ports}, {each.where for each in findings}
    return [each for each in causes(others) if ports.isdisjoint(each.ports) and each.where not in places]


def unused_ports(topology: Topology, readings: Mapping[Port, Reading]) -> list[str]:
    """A note, if there are any."""
    unused = [
        port
        for port, reading in readings.items()
        if reading.is_unused and port not in topology.cable_at and not reading.counters.get(DOWNED)
    ]
    have, are = ("has", "is") if len(unused) == 1 else ("have", "are")
    note = f"{listed(unused)} {have} never had a link since boot, and {are} taken to be unused"
    return [f"{note}. If a cable is plugged in there, that link is dead"] if unused else []


def listed(ports: Sequence[Port]) -> str:
    more = f" and {len(ports) - _MOST_NAMED:,} more" if len(ports) > _MOST_NAMED else ""
    return ", ".join(map(str, ports[:_MOST_NAMED])) + more
