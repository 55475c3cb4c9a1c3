"""The InfluxDB schema: records as points."""

import math

from influxdb_client import Point

from ibtestbed.campaign.plan import Trial
from ibtestbed.store.records import (
    Evaluated,
    Event,
    FaultChanged,
    PortSample,
    RequestEnded,
    RunInfo,
    StepFinished,
    TrialEnded,
    TrialStarted,
)

_NOT_FIELDS = {"t", "event", "rank", "collectives", "answer", "checksum"}
_LARGEST_INTEGER = 2**63 - 1  # InfluxDB 1.x has no unsigned type.


def to_line(info: RunInfo, trial: Trial, record: Event | PortSample) -> str | None:
    """Line protocol, or None for a record that only the run folder keeps."""
    tags: dict[str, object] = {"run": info.id, "trial": trial.id}
    fields: dict[str, object]
    match record:
        case PortSample(port=port):
            topology = info.plan.topology
            guid, peer = topology.by_name[port.node].port_guid(port.number), topology.peer(port)
            name = "ib_port"
            tags = {"node": port.node, "guid": f"{guid:#018x}", "port": port.number}
            tags |= {"peer": peer.node, "peer_port": peer.number}
            fields = {"state": record.state, "rate": record.rate_gbps}
            fields |= {counter: min(value, _LARGEST_INTEGER) for counter, value in record.counters.items()}
        case StepFinished() | Evaluated() | RequestEnded():
            name = "workload"
            tags |= {"scenario": trial.scenario, "rank": record.rank}
            fields = {}
            for field, value in record.model_dump(exclude=_NOT_FIELDS, exclude_none=True).items():
                # InfluxDB has no NaN or infinity, and its client would drop the field in silence.
                fields |= {field: value} if math.isfinite(value) else {f"{field}_nonfinite": str(value)}
        case FaultChanged():
            fault = trial.faults[record.fault]
            name = "event"
            tags["kind"] = fault.kind
            text = f"{fault.kind} on {fault.target}: {record.phase} {record.detail}".strip()
            fields = {"target": fault.target, "phase": record.phase, "text": text}
        case TrialStarted() | TrialEnded():
            name = "event"
            tags["kind"] = "trial"
            phase = "started" if isinstance(record, TrialStarted) else "ended"
            fields = {"target": trial.scenario, "phase": phase, "text": f"{trial.id} {phase}"}
        case _:
            return None
    # Line protocol cannot say a backslash at the end of a tag, or before a separator, so it is stored as U+FF3C.
    safe = {tag: str(value).replace("\\", "\N{FULLWIDTH REVERSE SOLIDUS}") for tag, value in tags.items()}
    point = Point.from_dict({"measurement": name, "tags": safe, "fields": fields, "time": round(record.t * 1e6) * 1000})
    return str(point.to_line_protocol())
