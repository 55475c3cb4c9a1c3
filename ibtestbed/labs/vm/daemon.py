"""Runs the guests, and plays their fabric's firmware with the twin's parts. It runs inside the lab's namespaces.

The guests' InfiniBand tools reach ibsim over the management network. Their data crosses a bridge that
learns as Ethernet does, on taps that are up while ibsim's link is. So a fault outlasts a guest's reboot.
Each guest has a second tap, to fail over to, that ibsim knows nothing of.
"""

import argparse
import socket
import subprocess
import sys
import time
from pathlib import Path

from ibtestbed.errors import LabError
from ibtestbed.fabric.topology import Cable
from ibtestbed.labs.tether import end_with_owner
from ibtestbed.labs.twin import layout as twin_layout
from ibtestbed.labs.twin import mad
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.links import Links
from ibtestbed.labs.twin.programs import batch, run
from ibtestbed.labs.twin.simulator import Simulator
from ibtestbed.labs.vm import qemu
from ibtestbed.labs.vm.layout import GUESTS, SIMULATOR_ADDRESS, TOPOLOGY, address
from ibtestbed.slot import wait_until

_TICK_S = 0.05
_BOOT_LIMIT_S = 600.0
_TOOL_LIMIT_S = 30.0
_TAPS = {cable: twin_layout.interface(TOPOLOGY, cable.a) for cable in TOPOLOGY.cables}


class Machines:
    def __init__(self, image: Path, logs: Path, kvm: bool) -> None:
        run("mount", "-t", "tmpfs", "lab", "/run")
        twin_layout.RUN.mkdir()
        links = ["link set lo up", "link add mgmt up type bridge", "link add fabric up type bridge"]
        links.append(f"address add {SIMULATOR_ADDRESS}/24 dev mgmt")
        for cable, tap in _TAPS.items():
            for name, bridge in [(cable.b.node, "mgmt"), (tap, "fabric"), (f"{tap}b", "fabric")]:
                links += [f"tuntap add {name} mode tap", f"link set {name} master {bridge} up"]
        batch("ip", links)
        self._up = set(TOPOLOGY.cables)
        self._first_seen: dict[str, float] = {}
        self._simulator = Simulator(TOPOLOGY, over_udp=True)
        client = mad.Client(TOPOLOGY, SIMULATOR_ADDRESS)
        self._counters = Counters(TOPOLOGY, self._simulator, client)
        self._links = Links(TOPOLOGY, self._simulator, client, self._counters)
        self._guests = {}
        for cable, tap in _TAPS.items():
            guest = cable.b.node
            with (logs / f"{guest}.log").open("wb") as console:
                argv = qemu.guest_command(guest, [guest, tap, f"{tap}b"], kvm)
                self._guests[guest] = subprocess.Popen(argv, cwd=image, stdin=subprocess.DEVNULL, stdout=console)

    def await_boot(self) -> None:
        if not wait_until(lambda: all(map(self._has_sshd, GUESTS)), _BOOT_LIMIT_S, 0.5):
            raise LabError(f"the guests did not start sshd in {_BOOT_LIMIT_S:g} s")

    def run(self) -> None:
        while True:
            time.sleep(_TICK_S)
            if not self._links.train(subnet := self._simulator.subnet(), self._follow):
                self._follow(subnet)
                if all(subnet.ports[cable.b].lid for cable in TOPOLOGY.cables):  # Counters are read by LID.
                    self._counters.copy(subnet)
            self._free_slots()

    def _has_sshd(self, guest: str) -> bool:
        if self._guests[guest].poll() is not None:
            raise LabError(f"QEMU ended as {guest} started")
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((address(guest, 0), 22)) == 0

    def _follow(self, subnet: Subnet) -> None:
        up: set[Cable] = {c for c in TOPOLOGY.cables if all(subnet.ports[end].physical == "LinkUp" for end in c)}
        batch("ip", (f"link set {_TAPS[cable]} {'up' if cable in up else 'down'}" for cable in up ^ self._up))
        self._up = up

    def _free_slots(self) -> None:
        """A guest's processes cannot be seen from here, but only a subnet manager needs its slot for long."""
        before, self._first_seen = self._first_seen, {}

        def is_dead(port: str, description: str) -> bool:
            self._first_seen[port] = before.get(port, time.monotonic())
            return "SM" not in description and time.monotonic() - self._first_seen[port] > _TOOL_LIMIT_S

        self._simulator.free_dead_clients(is_dead)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("image", type=Path)
    parser.add_argument("logs", type=Path)
    parser.add_argument("--kvm", action="store_true")
    arguments = parser.parse_args()
    end_with_owner()
    try:
        machines = Machines(arguments.image, arguments.logs, arguments.kvm)
        machines.await_boot()
        print("ready", flush=True)
        machines.run()
    except LabError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
