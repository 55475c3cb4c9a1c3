"""Reads ports, tables and counters with the InfiniBand tools, from one host."""

from collections.abc import Collection

from ibtestbed.campaign.plan import Trial
from ibtestbed.engine.nodes import Answer, Node
from ibtestbed.fabric import readings
from ibtestbed.fabric.routes import Route, directed_routes
from ibtestbed.fabric.status import parse_sminfo
from ibtestbed.fabric.topology import Cable, Port, Topology


def cuts_of(trial: Trial) -> set[Cable]:
    return {cable for fault in trial.faults if fault.cuts for cable in fault.cables}


def best_observer(trial: Trial, topology: Topology, powerless: Collection[str]) -> str | None:
    """The host that keeps most switches in sight through the trial's cuts."""
    able = [host for host in topology.operators if host not in {*powerless, *trial.unpowered}]
    return max(able, key=lambda host: len(directed_routes(topology, host, cuts_of(trial))), default=None)


class Reader:
    """A small fabric is scanned whole. Of a large one, only the switches in the topology are asked, one by one."""

    def __init__(self, node: Node, topology: Topology, cut: Collection[Cable]) -> None:
        self.topology = topology
        self._node = node
        host = node.host.name
        self._routes = directed_routes(topology, host, ()) | directed_routes(topology, host, cut)
        # Rails may be subnets of their own, so each port is read from a port that leads to it.
        self._via = {port: self._routes[port.node].via for port in topology.cable_at if port.node in self._routes}
        for own in topology.senders(host):
            self._via.setdefault(own, own)
        self._via |= {
            topology.peer(port): via for port, via in self._via.items() if topology.peer(port) not in self._via
        }

    def links(self) -> dict[Port, readings.Link]:
        """Of the ports that can be reached just now."""
        links = readings.parse_links("".join(answer.output for answer in self._scan("iblinkinfo", "iblinkinfo", "-l")))
        keys = {port: (self.topology.by_name[port.node].port_guid(port.number), port.number) for port in self._via}
        return {port: links[key] for port, key in keys.items() if key in links}

    def active_cables(self) -> set[Cable]:
        active = {port for port, link in self.links().items() if link.state == "Active"}
        return {cable for cable in self.topology.cables if active.issuperset(cable)}

    def visible_cables(self) -> set[Cable]:
        return {self.topology.cable_at[port] for port in self._via}

    def tables(self) -> dict[str, dict[int, int]]:
        answers = self._scan("dump_fts", "ibroute", "-n") if self._routes else []
        tables, known = readings.parse_tables("".join(answer.output for answer in answers)), self.topology.by_guid
        return {known[guid].name: table for guid, table in tables.items() if guid in known}

    def master(self) -> int | None:
        """The GUID of the subnet manager that is in charge."""
        own = self.topology.job_port(self._node.host.name)
        manager = parse_sminfo(self._tool("sminfo", own).output)
        return manager.guid if manager and manager.state == "MASTER" else None

    def counters(self, port: Port, lid: int, extended: bool) -> tuple[float, dict[int, dict[str, int]]]:
        """When they were read, and by port number. On a switch, all its ports are read."""
        which = ["-a", "-l", str(lid)] if self.topology.is_switch(port.node) else [str(lid), str(port.number)]
        answer = self._tool("perfquery", self._via[port], *(["-x"] if extended else []), *which)
        return answer.t, readings.parse_counters(answer.output)

    def _scan(self, whole: str, one: str, option: str) -> list[Answer]:
        if self.topology.is_partial and self._routes:
            return [self._tool(one, route.via, option, "-D", _hops(route)) for route in self._routes.values()]
        return [self._tool(whole, via, option) for via in dict.fromkeys(self._via.values())]

    def _tool(self, name: str, via: Port, *arguments: str) -> Answer:
        host = self._node.host
        return self._node.run(*host.sudo, name, *host.via(self.topology, via), *arguments)


def _hops(route: Route) -> str:
    return ",".join(map(str, route.hops))
