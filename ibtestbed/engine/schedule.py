"""Gives each armed fault its time and its cables, and follows it until it is undone."""

from collections.abc import Callable

from ibtestbed.campaign.plan import Trial
from ibtestbed.engine.collector import Collector
from ibtestbed.engine.deployment import armed_name
from ibtestbed.engine.nodes import Fleet, Message, now
from ibtestbed.store.records import FaultChanged, FaultPlanned, Phase

# An agent needs this much notice, to read the port and put the undo on disk.
_NOTICE_S = 0.3
_UNDONE: set[Phase] = {"skipped", "refused", "reverted"}


class Schedule:
    def __init__(
        self,
        trial: Trial,
        fleet: Fleet,
        collector: Collector | None,
        record: Callable[[FaultPlanned | FaultChanged], None],
        unguarded_until: float | None,
    ) -> None:
        """A host with no guard injects nothing that would last beyond ``unguarded_until``."""
        self._trial = trial
        self._fleet = fleet
        self._collector = collector
        self._record = record
        self._unguarded_until = unguarded_until
        self._numbers = {self._name(number): number for number in range(len(trial.faults))}
        self._unsent: dict[int, float] = {}
        self._phases: dict[int, dict[str, set[Phase]]] = {}  # What each of a fault's hosts has reported.
        self._notice_s = _NOTICE_S + 2 * max(node.clock.uncertainty_s for node in fleet.nodes.values())

    @property
    def may_be_injected(self) -> bool:
        return any(not phases & _UNDONE for hosts in self._phases.values() for phases in hosts.values())

    @property
    def awaited_hosts(self) -> set[str]:
        final = _UNDONE | {"stuck"}
        return {host for hosts in self._phases.values() for host, phases in hosts.items() if not phases & final}

    def start(self, origin: float) -> None:
        """If the first fault is too soon to give notice of, all move later together."""
        faults = self._trial.faults
        origin = max([origin, *(now() + self._notice_s - fault.at_s for fault in faults)])
        self._unsent = {number: origin + fault.at_s for number, fault in enumerate(faults)}

    def send_due(self) -> None:
        """A fault with one possible target goes at once; ``busiest`` is chosen as late as it can be."""
        for number, planned in list(self._unsent.items()):
            fault = self._trial.faults[number]
            variant = 0
            if len(fault.variants) > 1:
                if now() < planned - 2 * self._notice_s:
                    continue
                assert self._collector
                cables = [each.cables[0] for each in fault.variants]
                variant = cables.index(self._collector.busiest(cables, self._trial.job.nodes))
            del self._unsent[number]
            self._fire(number, variant, planned)

    def _fire(self, number: int, variant: int, planned: float) -> None:
        fault = self._trial.faults[number]
        self._record(FaultPlanned(t=now(), fault=number, planned=planned, cables=fault.variants[variant].cables))
        nodes = {site.host: self._fleet.nodes[site.host] for site in fault.variants[variant].sites}
        is_late = self._unguarded_until is not None and planned + fault.duration_s > self._unguarded_until
        if is_late and (unguarded := [name for name, node in nodes.items() if node.host.guard == "none"]):
            detail = f"it would outlast the Slurm job, and nothing on {unguarded[0]} would then undo it"
            self._record(FaultChanged(t=now(), fault=number, phase="refused", detail=detail))
            return
        self._phases[number] = {name: set() for name in nodes}
        which = {"fault": self._name(number), "armed": armed_name(self._trial, number), "variant": variant}
        for node in nodes.values():
            node.order("fire", **which, at=planned + node.clock.offset_s, duration_s=fault.duration_s)

    def take(self, message: Message) -> None:
        """A fault on several hosts starts with the first of them, and is effective or reverted with the last."""
        if (number := self._numbers.get(message.body["fault"])) is None:
            return
        change = FaultChanged.model_validate(message.body | {"t": message.t, "fault": number})
        hosts = self._phases[number]
        hosts[message.host].add(change.phase)
        count = sum(change.phase in phases for phases in hosts.values())
        wanted = {"started": 1, "effective": len(hosts), "reverted": len(hosts)}.get(change.phase, count)
        if count == wanted:
            self._record(change)

    def _name(self, number: int) -> str:
        return f"{self._trial.id}-f{number}"
