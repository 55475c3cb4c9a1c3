"""Follows each finding through time, so that a cause is reported once, and under its best name."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ibtestbed.diagnosis.findings import Finding, causes
from ibtestbed.fabric.topology import Port

FLAP_WINDOW_S = 600.0
_QUIET_S, _QUIET_SWEEPS = 2.0, 2
_REVISION_S = 120.0  # A link takes long to retrain, and a standby to take over.


@dataclass(eq=False)
class Case:
    finding: Finding
    at: float
    last: float  # When it was last found.
    misses: int = 0
    earlier: list[tuple[float, Finding]] = field(default_factory=list)  # What it was taken for before.
    is_replaced: bool = False


class Casebook:
    def __init__(self) -> None:
        self.open: list[Case] = []
        self._outages: list[Case] = []  # Closed, and yet to show whether they began a flap.

    def enter(self, t: float, findings: Iterable[Finding]) -> tuple[list[Case], list[Case]]:
        """Those that this opens, and those that it closes."""
        opened = []
        at: dict[Port | None, list[Case]] = {}
        for case in self.open:
            case.misses += 1
            for port in case.finding.ports or [None]:
                at.setdefault(port, []).append(case)
        for finding in causes(findings):
            known = [each for each in at.get(min(finding.ports, default=None), ()) if each.finding.explains(finding)]
            for case in known:
                is_same = (case.finding.kind, case.finding.ports) == (finding.kind, finding.ports)
                if is_same or case.finding.kind == finding.kind == "congestion":  # A jam shifts from sweep to sweep.
                    case.last, case.misses = t, 0
                if is_same and finding.kind != "link_down":  # Counts grow, but a link's last state is its way back up.
                    case.finding = finding
            if not known:
                opened.append(self._revise(Case(finding, t, t)))
        closed = [case for case in self.open if case.misses >= _QUIET_SWEEPS and t > case.last + _QUIET_S]
        self._outages += [case for case in closed if case.finding.kind.endswith("_down")]
        self._outages = [case for case in self._outages if t < case.last + FLAP_WINDOW_S and not case.is_replaced]
        self.open = [case for case in self.open if not case.is_replaced and case not in closed] + opened
        return opened, [case for case in closed if not case.is_replaced]

    def _revise(self, case: Case) -> Case:
        is_flap = case.finding.kind == "link_flap"
        for old in [*self.open, *self._outages] if is_flap else self.open:
            if case.finding.explains(old.finding) and (is_flap or case.at < old.at + _REVISION_S):
                old.is_replaced = True
                case.earlier += [*old.earlier, (old.at, old.finding)]
        return case
