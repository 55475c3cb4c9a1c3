"""A drain, which a campaign schedules as it does a fault."""

from typing import ClassVar

from ibtestbed.fabric import drains
from ibtestbed.faults import ways
from ibtestbed.faults.base import Ends, Fault, Ground, Site


class Drain(Fault):
    """Not a fault: moves the job's traffic off the target's cables, and lets it back after the duration.

    It is refused if it would take a host's last path. The trial is invalid unless the counters show the traffic gone.
    """

    ways: ClassVar = (ways.DRAIN,)
    takes_as_target: ClassVar = "a switch or a cable"
    signature: ClassVar = "the data counters of its cables all but stop"

    def sites(self, ground: Ground, ends: Ends) -> list[Site]:
        scope, topology = ground.scope, ground.topology
        if ground.path != "ip" and not all(topology.is_trunk(topology.cable_at[end]) for end in ends):
            raise ValueError("a queue pair is bound to its port, so under verbs only a trunk can be drained")
        cables = [topology.cable_at[end] for end in ends]
        protected = [host for host in topology.compute if ground.has_failover and scope.equipment[host].failover]
        ports = {host: scope.usable_ports(host, host in protected) for host in ground.nodes}
        name, sites = drains.name_of("campaign", cables), []
        try:
            drains.require_a_path(topology, cables, (ground.also_cut | ground.also_drained) - set(cables), ports)
            orders = drains.orders(scope, name, cables, protected)
        except ValueError as error:
            raise ValueError(f"{self.target!r} cannot be drained: {error}") from None
        for order in orders:
            ground.equip(ways.DRAIN, order.host)
            step = {key: getattr(order, key) for key in ("mechanism", "inject", "revert", "read")}
            step |= {"holds": f"{name} {order.mechanism}", "injected": name, "reverted": rf"(?s)\A(?!.*{name})"}
            sites.append(Site(topology.job_port(order.host), host=order.host, details={"step": step}))
        return sites
