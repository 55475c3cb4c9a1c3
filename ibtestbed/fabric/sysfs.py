"""A host's own ports, as ``ibstat``, ``ibstatus`` and the files under ``/sys/class/infiniband`` show them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ibtestbed.fabric.counters import Counts
from ibtestbed.fabric.status import Block, ibstat_blocks
from ibtestbed.fabric.sweep import Reading

_FILE = re.compile(r"(\d{1,3})/([\w/]++):(.*)")
_IBSTATUS = re.compile(r"Infiniband device '(.*)' port (\d{1,3}) status:")
_IBSTATUS_FILES = {"default gid": "gids/0", "base lid": "lid", "sm lid": "sm_lid", "phys state": "phys_state"}
_IBSTATUS_FILES |= {name: name for name in ("state", "rate", "link_layer")}
_RATE = re.compile(r"\((\d{1,2})X ?(\w*)\)")
_STATES = {"INIT": "Initialize", "DOWN": "Down", "ARMED": "Armed", "ACTIVE": "Active", "ACTIVE_DEFER": "Active"}
_IBSTAT_STATES = ("Down", "Initializing", "Armed", "Active")
_NO_LIDS = (0, 0xFFFF)


@dataclass(frozen=True)
class OwnPort:
    device: str
    number: int
    guid: int | None  # None where the text has none, or it has been blanked.
    node_guid: int | None
    reading: Reading
    rate_gbps: float
    is_infiniband: bool
    has_state: bool = True
    has_had_no_lid: bool = False  # No subnet manager has reached it since its driver was loaded.
    is_whole: bool = True


def parse_ports(text: str, t: float = 0.0) -> dict[tuple[str, int], Reading]:
    """The InfiniBand ports, by device and number. A file is a line ``path:value``, as ``grep -r .`` prints it."""
    ports = (port for host in parse_hosts(text, set()) for port in host if port.is_infiniband)
    return {(port.device, port.number): replace(port.reading, t=t) for port in ports}


def parse_hosts(text: str, taken: set[int]) -> list[list[OwnPort]]:
    """Each list is one host at one time: a tool that comes to the same device again is on the next.

    The places of the lines that were understood are added to ``taken``.
    """
    lines = [line.strip() for line in text.splitlines()]
    hosts: list[dict[tuple[str, int], OwnPort]] = []
    for blocks, read in [
        (ibstat_blocks(lines), _of_ibstat),
        (_ibstatus_blocks(lines), _of_files),
        (_file_blocks(lines), _of_files),
    ]:
        hosts.append({})
        for block in blocks:
            if port := read(block):
                taken.update(block.places)
                if (port.device, port.number) in hosts[-1]:
                    hosts.append({})
                hosts[-1][port.device, port.number] = port
    return [_settled(list(host.values())) for host in hosts if host]


def _settled(ports: Sequence[OwnPort]) -> list[OwnPort]:
    """With what can be told only from a host's ports together."""
    uses = Counter(port.guid for port in ports)
    working = {port.device for port in ports if port.is_infiniband and port.has_state and port.reading.is_up}
    for port in ports:
        # A port that polls may have a dead cable, so it is taken for unused only as the second of a working adapter.
        is_idle = bool(working) if port.reading.physical == "Disabled" else port.device in working
        has_no_link = port.reading.state == "Down" and port.reading.physical in ("Disabled", "Polling")
        port.reading.is_unused = is_idle and has_no_link and port.has_had_no_lid
    # Ports that share a GUID have had theirs blanked.
    return [port if uses[port.guid] == 1 else replace(port, guid=None, node_guid=None) for port in ports]


def _ibstatus_blocks(lines: Sequence[str]) -> list[Block]:
    blocks: list[Block] = []
    for at, line in enumerate(lines):
        name, _, value = line.partition(":")
        if match := _IBSTATUS.match(line):
            blocks.append(Block(match[1], int(match[2]), places=[at]))
        elif blocks and name in _IBSTATUS_FILES and _IBSTATUS_FILES[name] not in blocks[-1].values:
            blocks[-1].add(at, _IBSTATUS_FILES[name], value)
    return blocks


def _file_blocks(lines: Sequence[str]) -> list[Block]:
    blocks: list[Block] = []
    current: dict[tuple[str, str], Block] = {}
    for at, line in enumerate(lines):
        path, _, rest = line.partition("/ports/")
        if " " not in path and (match := _FILE.fullmatch(rest)):
            number, name, value = match.groups()
            if (path, number) not in current or name in current[path, number].values:
                blocks.append(Block(path.rpartition("/")[2], int(number)))
                current[path, number] = blocks[-1]
            current[path, number].add(at, name, value)
    return blocks


def _of_ibstat(block: Block) -> OwnPort | None:
    values = block.values
    if values.get("State") not in _IBSTAT_STATES:
        return None
    rate = re.match(r"\d{1,5}(\.\d+)?", values.get("Rate", ""))
    return OwnPort(
        device=block.device,
        number=block.number,
        guid=_number(values.get("Port GUID", "")) or None,
        node_guid=_number(values.get("Node GUID", "")) or None,
        reading=Reading(0, values["State"], values.get("Physical state", "")),
        rate_gbps=float(rate[0]) if rate else 0.0,
        is_infiniband=values.get("Link layer") != "Ethernet",
        has_had_no_lid=_has_had_no_lid(values.get("Base lid", ""), values.get("SM lid", "")),
        is_whole="Port GUID" in values,
    )


def _of_files(block: Block) -> OwnPort | None:
    files = block.values
    state, physical = (files.get(name, "").rpartition(": ")[2] for name in ("state", "phys_state"))
    counts = _counts(files)
    is_infiniband = files.get("link_layer") != "Ethernet"
    if state not in _STATES and (state or not (counts.values or "rate" in files)):
        return None
    rate = _RATE.search(files.get("rate", "")) if state != "DOWN" else None
    written = f"{rate[1]}x{rate[2] or 'SDR'}" if rate else ""
    reading = Reading(0, _STATES.get(state, "Active"), physical, written, counts.values, counts.saturated)
    return OwnPort(
        device=block.device,
        number=block.number,
        guid=_number("0x" + "".join(files.get("gids/0", "").split(":")[4:])) or None,  # A GID ends in the port's GUID.
        node_guid=None,
        reading=reading,
        rate_gbps=reading.rate_gbps,
        is_infiniband=is_infiniband,
        has_state=bool(state),
        has_had_no_lid=_has_had_no_lid(files.get("lid", ""), files.get("sm_lid", "")),
    )


def _counts(files: Mapping[str, str]) -> Counts:
    counts = Counts()
    for path, value in files.items():
        folder, _, name = path.rpartition("/")
        # One that the adapter lacks reads `N/A (no PMA)`. `lifespan` is a setting.
        if folder in ("counters", "hw_counters") and re.fullmatch(r"[0-9]{1,20}", value) and name != "lifespan":
            counts.add(name, int(value))
    return counts


def _has_had_no_lid(lid: str, sm_lid: str) -> bool:
    return _number(lid) in _NO_LIDS and _number(sm_lid) == 0


def _number(text: str) -> int | None:
    return int(text, 0) if re.fullmatch(r"0x[0-9a-fA-F]{1,16}|0|[1-9][0-9]{0,5}", text) else None
