"""The ibsim process and its console."""

import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterable

from ibtestbed.errors import LabError
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.dump import Subnet, parse_dump
from ibtestbed.labs.twin.netfile import netfile

_PROMPT = b"sim> "


def _name(port: Port) -> str:
    return f'"{port.node}"[{port.number}]'


class Simulator:
    def __init__(self, topology: Topology, over_udp: bool = False) -> None:
        (layout.RUN / "net").write_text(netfile(topology))
        argv = ["ibsim", "-s", *(["--remote"] if over_udp else []), "net"]
        self._process = subprocess.Popen(argv, cwd=layout.RUN, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._guard = threading.RLock()
        self._dump = ""
        self._subnet = Subnet()
        self._answer()
        self.subnet()  # The first prompt comes before ibsim's sockets are open; the first answer comes after.

    def subnet(self) -> Subnet:
        """The same object for as long as nothing changes."""
        with self._guard:
            dump = self._ask("Dump").partition("\n\n")[2]  # The first lines hold the time of day.
            if dump != self._dump:
                self._dump, self._subnet = dump, parse_dump(dump)
            return self._subnet

    def unlink(self, port: Port) -> None:
        self._ask(f"Unlink {_name(port)}")

    def relink(self, port: Port) -> None:
        self._ask(f"ReLink {_name(port)}")

    def set_counters(self, values: Iterable[tuple[Port, str, int]]) -> None:
        lines = (f"PerformanceSet {_name(port)} {counter}={value}\n" for port, counter, value in values)
        (layout.RUN / "batch").write_text("".join(lines))
        self._ask("!batch")

    def free_dead_clients(self, is_dead: Callable[[str, str], bool]) -> None:
        """ibsim has ten slots for clients, and one that is killed keeps its slot.

        ``is_dead`` gets each client's process id, or over UDP its port, and the rest of its line.
        """
        with self._guard:
            for slot, pid, rest in re.findall(r"Client (\d+): pid (\d+)(.*)", self._ask("Attached")):
                if is_dead(pid, rest):
                    self._ask(f"X {slot}")

    def _ask(self, line: str) -> str:
        assert self._process.stdin
        with self._guard:
            self._process.stdin.write(f"{line}\n".encode())
            return self._answer()

    def _answer(self) -> str:
        assert self._process.stdout
        answer = b""
        while not answer.endswith(_PROMPT):
            if not (chunk := os.read(self._process.stdout.fileno(), 1 << 16)):
                raise LabError(f"ibsim ended: {answer.decode(errors='replace')[-500:]}")
            answer += chunk
        return answer.decode(errors="replace")
