"""Tells which of the ports in saved output are the same port, and names each.

A port is known by its GUID, and by its host where the text names one. A description or a device's name is only a
label: every host has an mlx5_0, and every switch leaves the factory with the same description.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from ibtestbed.fabric.capture import Capture, Origin
from ibtestbed.fabric.counters import Place
from ibtestbed.fabric.naming import FACTORY, short_name
from ibtestbed.fabric.sysfs import OwnPort
from ibtestbed.fabric.topology import Port, Topology


class _Key(NamedTuple):
    host: str | int  # Its name. For a port with no GUID on a host with no name, its place in the capture's hosts.
    adapter: int | str  # The port's GUID, or else the device's name.
    number: int


class Identities:
    def __init__(self, capture: Capture, topology: Topology) -> None:
        self._capture = capture
        self._topology = topology
        self._listed = {
            (guid, number): node.name for node in topology.nodes for number, guid in node.port_guids.items()
        }
        self._hosts_with: defaultdict[int | None, set[str]] = defaultdict(set)
        for origin, ports in capture.hosts:
            for port in ports if origin.host else ():
                self._hosts_with[port.guid].add(origin.host)
        last = {
            self._key(place, port): (origin, port)
            for place, (origin, ports) in enumerate(capture.hosts)
            for port in ports
            if port.is_infiniband
        }
        self._has_several_files = len({origin.file for origin, _ in [*last.values(), *capture.vanished]}) > 1
        self._own = self._name_own_ports(last)
        self._own_by_guid = {(key.adapter, key.number): port for key, port in self._own.items()}
        self._described = self._name_described_nodes()

    def of_own(self, place: int, port: OwnPort) -> Port:
        """``place`` is its host's, in the capture's hosts."""
        return self._own[self._key(place, port)]

    def of_place(self, origin: Origin, place: Place) -> Port:
        if place.guid is not None:
            known = self._in_listing(place.guid, place.number) or self._own_by_guid.get((place.guid, place.number))
            return known or Port(self._described[place.guid], place.number)
        if end := self._capture.listing.lids.get(place.lid or 0):
            return Port(self._topology.by_guid[end[0]].name, place.number)
        if place.lid:
            return Port(f"{origin.host}/lid-{place.lid}".removeprefix("/"), place.number)
        # A directed route leads to another node from each host.
        return Port(f"{origin.host or origin.file}/{place.description or 'port'}".removeprefix("/"), place.number)

    def adapter(self, origin: Origin, device: str) -> str:
        """Its host's name comes first. Where that is not known, and there are several files, its file's does."""
        label = origin.host or (origin.file if self._has_several_files else "")
        return f"{label}/{device}" if label else device

    def _key(self, place: int, port: OwnPort) -> _Key:
        host = self._capture.hosts[place][0].host
        if port.guid is None:
            return _Key(host or place, port.device, port.number)
        if len(self._hosts_with[port.guid]) < 2:
            return _Key("", port.guid, port.number)
        return _Key(host, port.guid, port.number)

    def _in_listing(self, guid: int | None, number: int) -> Port | None:
        node = self._topology.by_guid.get(guid) if guid else None
        name = self._listed.get((guid or 0, number)) or (node.name if node else None)
        return Port(name, number) if name else None

    def _name_own_ports(self, last: dict[_Key, tuple[Origin, OwnPort]]) -> dict[_Key, Port]:
        named, wanted = {}, {}
        for key, (origin, port) in last.items():
            guids = [port.guid, port.node_guid] if key.host == "" else []
            if listed := next(filter(None, (self._in_listing(guid, port.number) for guid in guids)), None):
                named[key] = listed
            elif mapped := next(filter(None, (self._capture.names.get(guid or 0) for guid in guids)), None):
                wanted[key] = Port(short_name(mapped), port.number)
            else:
                host = origin.host or (min(self._hosts_with[port.guid], default="") if port.guid else "")
                wanted[key] = Port(self.adapter(origin._replace(host=host), port.device), port.number)
        uses, turns = Counter(wanted.values()), Counter[Port]()
        for key, name in wanted.items():
            turns[name] += 1
            if uses[name] == 1 and name.node not in self._topology.by_name:
                named[key] = name
            elif isinstance(key.adapter, int) and not key.host:
                named[key] = Port(f"{key.adapter:#018x}/{last[key][1].device}", name.number)
            else:
                named[key] = Port(f"{name.node}#{turns[name]}", name.number)
        return named

    def _name_described_nodes(self) -> dict[int, str]:
        """Those that ibqueryerrors lists. A description that is shared, or is a factory's, yields to the GUID."""
        wanted = {}
        for _, run in self._capture.error_lists:
            for place in run.ports:
                if place.guid is not None:
                    description = self._capture.names.get(place.guid, place.description)
                    is_switch = place.guid in run.switches
                    wanted[place.guid] = "" if FACTORY in description else short_name(description, is_switch)
        uses = Counter([*wanted.values(), *self._topology.by_name, *{port.node for port in self._own.values()}])
        return {
            guid: name if name and uses[name] == 1 and not name.startswith(("0x", "lid-")) else f"{guid:#018x}"
            for guid, name in wanted.items()
        }
