"""The ibsim process and its console."""

import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterable

from ibtestbed.errors import LabError
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.dump import Dumps, Subnet
from ibtestbed.labs.twin.netfile import netfile, simulated_name

_PROMPT = b"sim> "
# OpenSM's options for the fields of a port that ibsim does not let it set. With other values it writes to every port
# in every sweep, and what it read a moment before then undoes a change of the link's rate.
FIXED_PORT_OPTIONS = {
    "local_phy_errors_threshold": 0,
    "overrun_errors_threshold": 0,
    "subnet_timeout": 31,
    "m_key_lease_period": 4089,
    "part_enforce": "off",
}


class Simulator:
    def __init__(self, topology: Topology, over_udp: bool = False) -> None:
        (layout.RUN / "net").write_text(netfile(topology))
        ports = sum(node.port_count + 1 for node in topology.nodes)
        sizes = [f"-N{len(topology.nodes) + 1}", f"-S{len(topology.switches) + 1}", f"-P{ports + 1}"]
        argv = ["ibsim", "-s", *sizes, *(["--remote"] if over_udp else []), "net"]
        self._names = {node.name: simulated_name(node) for node in topology.nodes}
        self._dumps = Dumps({own: name for name, own in self._names.items()})
        self._process = subprocess.Popen(argv, cwd=layout.RUN, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._guard = threading.RLock()
        self._dump = b""
        self._subnet = Subnet()
        self._answer()
        self.subnet()  # The first prompt comes before ibsim's sockets are open; the first answer comes after.

    def subnet(self) -> Subnet:
        """The same object for as long as nothing changes."""
        with self._guard:
            dump = self._ask("Dump").partition(b"\n\n")[2]  # The first lines hold the time of day.
            if dump != self._dump:
                self._dump, self._subnet = dump, self._dumps.parse(dump)
            return self._subnet

    def unlink(self, port: Port) -> None:
        self._ask(f"Unlink {self._name(port)}")

    def relink(self, port: Port) -> None:
        self._ask(f"ReLink {self._name(port)}")

    def set_counters(self, values: Iterable[tuple[Port, str, int]]) -> None:
        lines = (f"PerformanceSet {self._name(port)} {counter}={value}\n" for port, counter, value in values)
        (layout.RUN / "batch").write_text("".join(lines))
        self._ask("!batch")

    def free_dead_clients(self, is_dead: Callable[[str, str], bool]) -> None:
        """ibsim has ten slots for clients, and one that is killed keeps its slot.

        ``is_dead`` gets each client's process id, or over UDP its port, and the rest of its line.
        """
        with self._guard:
            for slot, pid, rest in re.findall(r"Client (\d+): pid (\d+)(.*)", self._ask("Attached").decode()):
                if is_dead(pid, rest):
                    self._ask(f"X {slot}")

    def _name(self, port: Port) -> str:
        return f'"{self._names[port.node]}"[{port.number}]'

    def _ask(self, line: str) -> bytes:
        assert self._process.stdin
        with self._guard:
            self._process.stdin.write(f"{line}\n".encode())
            return self._answer()

    def _answer(self) -> bytes:
        assert self._process.stdout
        answer = bytearray()
        while not answer.endswith(_PROMPT):
            if not (chunk := os.read(self._process.stdout.fileno(), 1 << 16)):
                raise LabError(f"ibsim ended: {answer.decode(errors='replace')[-500:]}")
            answer += chunk
        return bytes(answer)
