"""The InfluxDB schema: records as points."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import starmap

from influxdb_client import Point

from ibtestbed.campaign.plan import Trial
from ibtestbed.diagnosis.findings import Finding
from ibtestbed.fabric.sweep import Reading
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.store.records import (
    Evaluated,
    Event,
    FaultChanged,
    PathChanged,
    RequestEnded,
    Restarted,
    RunInfo,
    StepFinished,
    TrialEnded,
    TrialStarted,
)

_NOT_FIELDS = {"t", "event", "rank", "collectives", "answer", "checksum"}
_LARGEST_INTEGER = 2**63 - 1  # InfluxDB 1.x has no unsigned type.


def to_line(info: RunInfo, trial: Trial, record: Event) -> str | None:
    """Line protocol, or None for a record that only the run folder keeps."""
    tags: dict[str, object] = {"run": info.id, "trial": trial.id}
    match record:
        case StepFinished() | Evaluated() | RequestEnded():
            values = record.model_dump(exclude=_NOT_FIELDS, exclude_none=True).items()
            series = _workload_series(info.id, trial.id, trial.scenario, record.rank)
            return f"{series} {','.join(starmap(_number, values))} {_nanoseconds(record.t)}"
        case FaultChanged():
            fault = trial.faults[record.fault]
            tags["kind"] = fault.kind
            text = f"{fault.kind} on {fault.target}: {record.phase} {record.detail}".strip()
            fields = {"target": fault.target, "phase": record.phase, "text": text}
        case TrialStarted() | TrialEnded():
            tags["kind"] = "trial"
            phase = "started" if isinstance(record, TrialStarted) else "ended"
            fields = {"target": trial.scenario, "phase": phase, "text": f"{trial.id} {phase}"}
        case PathChanged():
            tags["kind"] = "failover"
            text = f"{record.node} to {record.peer}: {' to '.join(record.path or ['no path'])}"
            fields = {"target": record.node, "phase": record.reason, "text": text}
        case Restarted(rank=0):
            tags["kind"] = "restart"
            fields = {"target": trial.scenario, "phase": "started", "text": f"{trial.id} restarts"}
        case _:
            return None
    return _line("event", tags, fields, _nanoseconds(record.t))


def finding_line(tags: Mapping[str, object], finding: Finding, phase: str, t: float, number: int) -> str:
    """Points with the same tags and time would be one, so each of a moment's findings has a number."""
    fields = {"target": " - ".join(finding.where), "phase": phase, "text": f"{finding.text} ({phase})"}
    return _line("event", {**tags, "kind": finding.kind}, fields, _nanoseconds(t) + 1 + number % 999)


class PortPoints:
    """A fabric has thousands of ports, so all that does not change in a port's line is worked out once."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._heads: dict[tuple[Port, str, str, str, tuple[str, ...], float | None], str] = {}
        self._forms: dict[tuple[str, ...], str] = {}

    def line(self, port: Port, reading: Reading, late_s: float = 0.0) -> str:
        key = port, reading.state, reading.physical, reading.rate, reading.saturated, reading.tick_s
        names = tuple(reading.counters)
        if key not in self._heads:
            self._heads[key] = self._head(port, reading)
        if names not in self._forms:
            self._forms[names] = "".join(f",{name}=%di" for name in names) + " %d"
        values = tuple(reading.counters.values())
        if values and max(values) > _LARGEST_INTEGER:
            values = tuple(min(value, _LARGEST_INTEGER) for value in values)
        return self._heads[key] + self._forms[names] % (*values, _nanoseconds(reading.t + late_s))

    def _head(self, port: Port, reading: Reading) -> str:
        topology = self._topology
        guid = topology.by_name[port.node].port_guid(port.number)
        tags: dict[str, object] = {"node": port.node, "guid": f"{guid:#018x}", "port": port.number}
        if port in topology.cable_at:
            tags |= dict(zip(("peer", "peer_port"), topology.peer(port), strict=True))
        fields: dict[str, object] = {
            "state": reading.state,
            "physical_state": reading.physical,
            "up": int(reading.is_up),
        }
        fields |= {"rate": reading.rate_gbps, "saturated": len(reading.saturated)}
        if reading.tick_s:
            fields["tick_s"] = reading.tick_s * topology.slowdown
        return _line("ib_port", tags, fields, 0).removesuffix(" 0")


@lru_cache
def _workload_series(run: str, trial: str, scenario: str, rank: int) -> str:
    tags = {"run": run, "trial": trial, "scenario": scenario, "rank": rank}
    return _line("workload", tags, {"none": 0}, 0).removesuffix(" none=0i 0")


def _number(field: str, value: float) -> str:
    if not math.isfinite(value):  # InfluxDB has no NaN or infinity.
        return f'{field}_nonfinite="{value}"'
    return f"{field}={value}{'i' * (type(value) is int)}"


def _nanoseconds(t: float) -> int:
    return round(t * 1e6) * 1000


def _line(name: str, tags: Mapping[str, object], fields: Mapping[str, object], time_ns: int) -> str:
    # Line protocol cannot say a backslash at the end of a tag, or before a separator, so it is stored as U+FF3C.
    safe = {tag: str(value).replace("\\", "\N{FULLWIDTH REVERSE SOLIDUS}") for tag, value in tags.items()}
    return str(
        Point.from_dict({"measurement": name, "tags": safe, "fields": fields, "time": time_ns}).to_line_protocol()
    )
