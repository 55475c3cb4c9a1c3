"""Chooses the hosts that inject a fault and undo it, within what the lab allows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ibtestbed.campaign.plan import PlannedFault, Variant
from ibtestbed.errors import LabError
from ibtestbed.fabric import targets
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.faults.base import Fault, Site


@dataclass(frozen=True)
class Placement:
    """Its methods raise ValueError for a fault that is refused, and LabError where only a host's rights are lacking."""

    topology: Topology
    scope: Scope

    def options(self, fault: Fault) -> list[tuple[Cable, ...]]:
        """The sets of cables that the fault may hit."""
        if self.scope.powerless and not self.topology.cables:
            raise self._no_rights(fault, self.scope.powerless)
        options = targets.candidates(self.topology, self.scope.rename(fault.target))
        for cable in (cable for cables in options for cable in cables):
            if not any(map(self.scope.may_change, cable)):
                raise ValueError(
                    f"{fault.target!r} takes in {cable}, which the inventory does not allow. Faults may touch the "
                    "cables of its own hosts and what ibtestbed_allow lists, but nothing in ibtestbed_deny"
                )
            if fault.cuts and cable in self.scope.lifelines:
                raise ValueError(f"{fault.target!r} would cut {cable}, and {self.scope.lifelines[cable]}")
        return options

    def place(self, fault: Fault, options: list[tuple[Cable, ...]], also_cut: set[Cable]) -> PlannedFault:
        """So that it can be undone, whatever else is down at the time."""
        variants = []
        for cables in options:
            if not (sites := self._sites(fault, cables, also_cut)):
                raise self._why_not(fault, cables, also_cut)
            variants.append(Variant(cables, tuple(sites)))
        host = variants[0].sites[0].host
        return PlannedFault(
            fault.kind, fault.target, fault.at, fault.duration, fault.parameters(), host, tuple(variants)
        )

    def _sites(self, fault: Fault, cables: Sequence[Cable], also_cut: set[Cable]) -> list[Site] | None:
        """From one host if that can be done. Otherwise each cable has its own, as when hosts may touch no switch."""
        if sites := self._from_one_host(fault, cables, also_cut):
            return sites
        each = [self._from_one_host(fault, [cable], {*also_cut, *cables} - {cable}) for cable in cables]
        return [site for sites in each for site in sites or ()] if all(each) else None

    def _from_one_host(self, fault: Fault, cables: Sequence[Cable], also_cut: set[Cable]) -> list[Site] | None:
        for host in self.topology.operators:
            barred = self.topology.rails(host) if host in self.scope.one_way else ()

            def may_change(port: Port, barred: Collection[Port] = barred) -> bool:
                return self.scope.may_change(port) and port not in barred

            if host not in self.scope.powerless and (
                sites := fault.sites(self.topology, host, cables, also_cut, may_change)
            ):
                return sites
        return None

    def _why_not(self, fault: Fault, cables: Sequence[Cable], also_cut: set[Cable]) -> Exception:
        def hosts_under(scope: Scope) -> set[str]:
            return {site.host for site in Placement(self.topology, scope)._sites(fault, cables, also_cut) or ()}

        if needed := hosts_under(replace(self.scope, powerless={})) & set(self.scope.powerless):
            return self._no_rights(fault, needed)
        if needed := hosts_under(replace(self.scope, powerless={}, one_way={})) & set(self.scope.one_way):
            host = min(needed)
            return ValueError(
                f"{fault.target!r} could not be undone: on {host}, {self.scope.one_way[host]}. Upgrade it, or add the "
                "cable's switch port to ibtestbed_allow, so that another host can cut it there"
            )
        return ValueError(
            f"no host could reach {fault.target!r} to undo this fault, since it or an overlapping one cuts the way "
            "there; keep cuts apart in time, or name single cables"
        )

    def _no_rights(self, fault: Fault, hosts: Collection[str]) -> LabError:
        reasons = "".join(f"\n  {host}: {self.scope.powerless[host]}" for host in sorted(hosts))
        return LabError(f"{fault.kind} on {fault.target} needs the InfiniBand management tools.{reasons}")
