"""Runs the guests, and plays their fabric's firmware with the twin's parts. It runs inside the lab's namespaces.

The guests' InfiniBand tools reach ibsim over the management network. Their data crosses cables that are
up while ibsim's links are. So a fault outlasts a guest's reboot.
"""

import argparse
import contextlib
import itertools
import socket
import subprocess
import sys
import time
from pathlib import Path

from ibtestbed.errors import LabError
from ibtestbed.fabric.topology import Topology
from ibtestbed.labs.tether import end_with_owner
from ibtestbed.labs.twin import layout as twin_layout
from ibtestbed.labs.twin import mad
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.links import Links
from ibtestbed.labs.twin.programs import run
from ibtestbed.labs.twin.simulator import Simulator
from ibtestbed.labs.vm import cables, qemu
from ibtestbed.labs.vm.layout import SIMULATOR_ADDRESS, address, fabric
from ibtestbed.slot import wait_until

_TICK_S = 0.05
_BOOT_LIMIT_S = 600.0
_TOOL_LIMIT_S = 30.0
_COUNT_EVERY = 10


class Machines:
    def __init__(self, topology: Topology, image: Path, logs: Path, kvm: bool) -> None:
        run("mount", "-t", "tmpfs", "lab", "/run")
        twin_layout.RUN.mkdir()
        self._topology = topology
        cables.lay(topology)
        self._first_seen: dict[str, float] = {}
        self._simulator = Simulator(topology, over_udp=True)
        client = mad.Client(topology, SIMULATOR_ADDRESS)
        self._counters = Counters(topology, self._simulator, client)
        self._links = Links(topology, self._simulator, client, self._counters)
        self._cables = cables.Cables(topology, self._counters)
        self._guests = {}
        for guest in topology.compute:
            with (logs / f"{guest}.log").open("wb") as console:
                argv = qemu.guest_command(guest, kvm)
                self._guests[guest] = subprocess.Popen(argv, cwd=image, stdin=subprocess.DEVNULL, stdout=console)

    def await_boot(self) -> None:
        if not wait_until(lambda: all(map(self._has_sshd, self._guests)), _BOOT_LIMIT_S, 0.5):
            raise LabError(f"the guests did not start sshd in {_BOOT_LIMIT_S:g} s")

    def run(self) -> None:
        for tick in itertools.count():
            time.sleep(_TICK_S)
            if not tick % _COUNT_EVERY:
                with contextlib.suppress(LabError, OSError):  # Such as from a relay that was killed.
                    self._cables.count()
            if not self._links.train(subnet := self._simulator.subnet(), self._cables.follow):
                self._cables.follow(subnet)
                if all(subnet.ports[cable.b].lid for cable in self._topology.cables):  # Counters are read by LID.
                    self._counters.copy(subnet)
            self._free_slots()

    def _has_sshd(self, guest: str) -> bool:
        if self._guests[guest].poll() is not None:
            raise LabError(f"QEMU ended as {guest} started")
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((address(guest, 0), 22)) == 0

    def _free_slots(self) -> None:
        """A guest's processes cannot be seen from here, but only a subnet manager needs its slot for long."""
        before, self._first_seen = self._first_seen, {}

        def is_dead(port: str, description: str) -> bool:
            self._first_seen[port] = before.get(port, time.monotonic())
            return "SM" not in description and time.monotonic() - self._first_seen[port] > _TOOL_LIMIT_S

        self._simulator.free_dead_clients(is_dead)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("guests", type=int)
    parser.add_argument("image", type=Path)
    parser.add_argument("logs", type=Path)
    parser.add_argument("--kvm", action="store_true")
    arguments = parser.parse_args()
    end_with_owner()
    try:
        machines = Machines(fabric(arguments.guests), arguments.image, arguments.logs, arguments.kvm)
        machines.await_boot()
        print("ready", flush=True)
        machines.run()
    except LabError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
