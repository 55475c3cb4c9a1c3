"""Runs diagnosis on what a trial observed of the fabric."""

from collections import defaultdict

from ibtestbed.diagnosis.cases import Case
from ibtestbed.diagnosis.doctor import Doctor
from ibtestbed.fabric.sweep import Reading, Sweep
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.store.records import Swept
from ibtestbed.store.runfolder import TrialRecord


def fabric_cases(record: TrialRecord, topology: Topology) -> list[Case]:
    """The detectors are given the sweeps, and nothing else of the record."""
    ports: defaultdict[int, dict[Port, Reading]] = defaultdict(dict)
    for sample in record.samples:
        ports[sample.sweep][sample.port] = sample.reading()
    doctor, cases = Doctor(topology, only_changes=True), []
    for event in record.events:
        if isinstance(event, Swept) and (event.sweep in ports or (ports and not record.counters_damage)):
            masters = {Port.parse(port): guid for port, guid in event.masters.items()}
            cases += doctor.see(Sweep(event.t, ports[event.sweep], masters))[0]
    return [case for case in cases if not case.is_replaced]
