"""Gives each armed fault its time and its cables, and follows it until it is undone."""

from collections.abc import Callable

from ibtestbed.campaign.plan import Trial
from ibtestbed.engine.ansible import armed_name
from ibtestbed.engine.collector import Collector
from ibtestbed.engine.nodes import Fleet, Message, now
from ibtestbed.store.records import FaultChanged, FaultPlanned

# An agent needs this much notice, to read the port and put the undo on disk.
_NOTICE_S = 0.3


class Schedule:
    def __init__(
        self,
        trial: Trial,
        fleet: Fleet,
        collector: Collector,
        record: Callable[[FaultPlanned | FaultChanged], None],
    ) -> None:
        self._trial = trial
        self._fleet = fleet
        self._collector = collector
        self._record = record
        self._numbers = {self._name(number): number for number in range(len(trial.faults))}
        self._unsent: dict[int, float] = {}
        self.open: set[int] = set()  # Sent to an agent, and not known to be undone.
        self._answered: set[int] = set()

    def start(self, origin: float) -> None:
        """If the first fault is too soon to give notice of, all move later together."""
        faults = self._trial.faults
        origin = max([origin, *(now() + _NOTICE_S - fault.at_s for fault in faults)])
        self._unsent = {number: origin + fault.at_s for number, fault in enumerate(faults)}

    def send_due(self) -> None:
        """A fault with one possible target goes at once; ``busiest`` is chosen as late as it can be."""
        for number, planned in list(self._unsent.items()):
            fault = self._trial.faults[number]
            variant = 0
            if len(fault.variants) > 1:
                if now() < planned - 2 * _NOTICE_S:
                    continue
                cables = [each.cables[0] for each in fault.variants]
                variant = cables.index(self._collector.busiest(cables))
            del self._unsent[number]
            self.open.add(number)
            self._record(FaultPlanned(t=now(), fault=number, planned=planned, cables=fault.variants[variant].cables))
            node = self._fleet.nodes[fault.host]
            which = {"fault": self._name(number), "armed": armed_name(self._trial, number), "variant": variant}
            node.order("fire", **which, at=planned + node.clock.offset_s, duration_s=fault.duration_s)

    def take(self, message: Message) -> None:
        if (number := self._numbers.get(message.body["fault"])) is None:
            return
        change = FaultChanged.model_validate(message.body | {"t": message.t, "fault": number})
        self._record(change)
        if change.phase in ("skipped", "refused", "reverted", "stuck"):
            self._answered.add(number)
            if change.phase != "stuck":
                self.open.discard(number)

    def _name(self, number: int) -> str:
        return f"{self._trial.id}-f{number}"

    def is_awaited(self) -> bool:
        return bool(self.open - self._answered)
