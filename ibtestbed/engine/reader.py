"""Reads ports, tables and counters with the InfiniBand tools, from one host."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ibtestbed.engine.clock import Answer
from ibtestbed.fabric.counters import ALL_PORTS, Counts, parse_perfquery, reset_mask
from ibtestbed.fabric.links import LinkLine, link_lines
from ibtestbed.fabric.routes import Route, directed_routes
from ibtestbed.fabric.status import parse_sminfo
from ibtestbed.fabric.tables import parse_tables
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.labs.lab import Host


class Reader:
    """A small fabric is scanned whole. Of a large one, only the switches in the topology are asked, one by one."""

    def __init__(
        self,
        host: Host,
        run: Callable[..., Answer],
        topology: Topology,
        cut: Collection[Cable] = (),
        ports: Sequence[Port] | None = None,
    ) -> None:
        self.host = host
        self.topology = topology
        self._run = run
        self._routes = directed_routes(topology, host.name, ()) | directed_routes(topology, host.name, cut)
        # Rails may be subnets of their own, so each port is read from a port that leads to it.
        wanted = ports or list(topology.cable_at)
        self._via = {port: self._routes[port.node].via for port in wanted if port.node in self._routes}
        for own in topology.senders(host.name):
            self._via.setdefault(own, own)
        for cable in topology.cables:
            if via := self._via.get(cable.a, self._via.get(cable.b)):
                self._via |= {end: via for end in cable if end not in self._via}
        self.ports = [port for port in wanted if port in self._via]  # Those on the host's subnets.

    def links(self) -> dict[Port, LinkLine]:
        """Of the ports that can be reached just now. A far end with no line of its own is in the near end's state."""
        lines = list(link_lines("".join(answer.output for answer in self._scan("iblinkinfo", "iblinkinfo", "-l"))))
        lines[:0] = [replace(line, near=line.far) for line in lines if line.far]
        found = {(line.near.guid, line.near.number): line for line in lines}
        keys = {port: (self.topology.by_name[port.node].port_guid(port.number), port.number) for port in self._via}
        return {port: found[key] for port, key in keys.items() if key in found}

    def active_cables(self) -> set[Cable]:
        active = {port for port, link in self.links().items() if link.state == "Active"}
        return {cable for cable in self.topology.cables if active.issuperset(cable)}

    def visible_cables(self) -> set[Cable]:
        return {cable for cable in self.topology.cables if cable.a in self._via}

    def tables(self) -> dict[str, dict[int, int]]:
        answers = self._scan("dump_fts", "ibroute", "-n") if self._routes else []
        tables, known = parse_tables("".join(answer.output for answer in answers)), self.topology.by_guid
        return {known[guid].name: table for guid, table in tables.items() if guid in known}

    def master(self, via: Port | None = None) -> int | None:
        """The GUID of the subnet manager that is in charge."""
        manager = parse_sminfo(self.tool("sminfo", via or self.topology.job_port(self.host.name)).output)
        return manager.guid if manager and manager.state == "MASTER" else None

    def masters(self) -> dict[Port, int | None]:
        return {via: self.master(via) for via in dict.fromkeys(self._via.values())}

    def counters(self, port: Port, lid: int, extended: bool) -> tuple[float, dict[int, Counts]]:
        """When they were read, and by port number. On a switch, all its ports are read."""
        which = ["-a", "-l", str(lid)] if self.topology.is_switch(port.node) else [str(lid), str(port.number)]
        answer = self.tool("perfquery", self._via[port], *(["-x"] if extended else []), *which)
        blocks = parse_perfquery(answer.output)
        return answer.t, {place.number: counts for place, _, counts in blocks if place.number != ALL_PORTS}

    def reset(self, port: Port, lid: int, names: tuple[str, ...]) -> None:
        if mask := reset_mask(names):  # A mask of 0 would reset them all.
            self.tool("perfquery", self._via[port], "-R", str(lid), str(port.number), f"{mask:#x}")

    def tool(self, name: str, via: Port, *arguments: str) -> Answer:
        return self._run(*self.host.sudo, name, *self.host.via(self.topology, via), *arguments)

    def _scan(self, whole: str, one: str, option: str) -> list[Answer]:
        if self.topology.is_partial and self._routes:
            return [self.tool(one, route.via, option, "-D", _hops(route)) for route in self._routes.values()]
        return [self.tool(whole, via, option) for via in dict.fromkeys(self._via.values())]


def _hops(route: Route) -> str:
    return ",".join(map(str, route.hops))
