"""A fabric's nodes and the cables between their ports."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple


class Port(NamedTuple):
    node: str
    number: int

    def __str__(self) -> str:
        return f"{self.node}:{self.number}"

    @classmethod
    def parse(cls, text: str) -> "Port":
        node, _, number = text.rpartition(":")
        return cls(node, int(number))


class Cable(NamedTuple):
    """Where only one end is on a switch, that end is ``a``."""

    a: Port
    b: Port

    def __str__(self) -> str:
        return f"{self.a} - {self.b}"


@dataclass(frozen=True)
class Node:
    name: str
    kind: Literal["switch", "adapter"]
    guid: int
    port_count: int
    device: str | None = None  # What its host calls an adapter.
    port_guids: dict[int, int] = field(default_factory=dict)
    description: str = ""

    def port_guid(self, number: int) -> int:
        """A switch's ports share its GUID. Where none was read, an adapter's follow on from its own."""
        return self.guid if self.kind == "switch" else self.port_guids.get(number, self.guid + number)


@dataclass(frozen=True)
class Topology:
    name: str
    nodes: tuple[Node, ...]
    cables: tuple[Cable, ...]
    compute: tuple[str, ...]
    subnet_managers: tuple[str, ...]
    rate_gbps: float
    # Each host's InfiniBand ports, cabled or not, and the one that its jobs use. In a built-in topology
    # these are empty: a host is the adapter of the same name, and uses port 1.
    host_ports: dict[str, tuple[Port, ...]] = field(default_factory=dict)
    job_ports: dict[str, Port] = field(default_factory=dict)
    is_partial: bool = False  # The fabric has more switches than these.

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def by_guid(self) -> dict[int, Node]:
        return {node.guid: node for node in self.nodes}

    @cached_property
    def cable_at(self) -> dict[Port, Cable]:
        return {end: cable for cable in self.cables for end in cable}

    @property
    def switches(self) -> list[Node]:
        return [node for node in self.nodes if node.kind == "switch"]

    @property
    def adapters(self) -> list[Node]:
        return [node for node in self.nodes if node.kind == "adapter"]

    @property
    def adapter_ports(self) -> list[Port]:
        return [port for node in self.adapters for port in self.ports_of(node.name)]

    @property
    def operators(self) -> tuple[str, ...]:
        """The hosts that can inject faults and read the fabric, those that run no job first."""
        return tuple(dict.fromkeys((*self.subnet_managers, *self.compute)))

    def rails(self, host: str) -> tuple[Port, ...]:
        """The first is the host's port on rail 1."""
        return self.host_ports[host] if self.host_ports else tuple(self.ports_of(host))

    def job_port(self, host: str) -> Port:
        return self.job_ports.get(host, Port(host, 1))

    def senders(self, host: str) -> list[Port]:
        """The ports that a host can send management packets from, its job's first. ibsim gives it only one."""
        ports = dict.fromkeys([self.job_port(host), *self.host_ports.get(host, ())])
        return [port for port in ports if port in self.cable_at]

    def is_switch(self, name: str) -> bool:
        return self.by_name[name].kind == "switch"

    def is_trunk(self, cable: Cable) -> bool:
        """Whether the cable joins two switches."""
        return all(self.is_switch(end.node) for end in cable)

    def peer(self, port: Port) -> Port:
        a, b = self.cable_at[port]
        return b if port == a else a

    def ports_of(self, name: str) -> list[Port]:
        """The node's ports that have a cable, in order."""
        ports = (Port(name, number) for number in range(1, self.by_name[name].port_count + 1))
        return [port for port in ports if port in self.cable_at]
