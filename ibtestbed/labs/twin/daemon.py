"""The twin's firmware loop. It runs inside the twin's namespaces, and they end when it does."""

import argparse
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ibtestbed.errors import LabError
from ibtestbed.fabric.builtin import TOPOLOGIES
from ibtestbed.fabric.topology import Topology
from ibtestbed.labs.tether import end_with_owner
from ibtestbed.labs.twin import control, layout, mad, nodes
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.dataplane import DataPlane
from ibtestbed.labs.twin.drops import Drops
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.labs.twin.links import Links
from ibtestbed.labs.twin.managers import SubnetManagers
from ibtestbed.labs.twin.partitions import Partitions
from ibtestbed.labs.twin.programs import run
from ibtestbed.labs.twin.relays import Relays
from ibtestbed.labs.twin.shapers import Shapers
from ibtestbed.labs.twin.simulator import Simulator
from ibtestbed.labs.twin.wire import Wire
from ibtestbed.slot import wait_until

_TICK_S = 0.01
_COPY_COUNTERS_S = 0.05
_CHORES_S = 0.25


def _repeat(chore: Callable[[], None]) -> None:
    while True:
        time.sleep(_CHORES_S)
        with contextlib.suppress(LabError, OSError):  # Such as from a relay that was killed.
            chore()


class Firmware:
    def __init__(self, topology: Topology, preload: str, logs: Path, sweep_on_change: bool) -> None:
        run("mount", "-t", "tmpfs", "twin", "/run")
        layout.RUN.mkdir()
        nodes.furnish(topology, preload)
        self._topology = topology
        self._sweep_on_change = sweep_on_change
        self._plane = DataPlane(topology)
        self._simulator = Simulator(topology)
        client = mad.Client()
        self._counters = Counters(topology, self._simulator, client)
        self._links = Links(topology, self._simulator, client, self._counters)
        self._shapers = Shapers(topology, self._counters)
        drops = Drops(topology, self._counters)
        self._wire = Wire(topology, drops, Relays(topology, self._plane, self._counters), self._shapers)
        self._partitions = Partitions(topology, client, drops)
        self._managers = SubnetManagers(topology, self._simulator, preload, logs)
        self._subnet = Subnet()

    def bring_up(self) -> None:
        master, *standbys = self._topology.subnet_managers
        self._managers.restore(master)
        self._await("OpenSM did not bring the ports up", lambda now: all(p.is_active for p in now.ports.values()))
        for name in standbys:
            self._managers.restore(name)
        self._follow(self._simulator.subnet())
        wanted = {master: "master"} | dict.fromkeys(standbys, "standby")
        self._await("the subnet managers did not agree on a master", lambda _: self._managers.roles() == wanted)
        control.serve(self._wire, self._links, self._managers, self._status)
        for chore in (self._wire.count, self._managers.watch):
            threading.Thread(target=_repeat, args=(chore,), daemon=True).start()

    def run(self) -> None:
        next_copy = next_chores = 0.0
        while True:
            time.sleep(_TICK_S)
            subnet = self._simulator.subnet()
            if self._links.train(subnet, self._follow):
                subnet = self._simulator.subnet()
                if self._sweep_on_change:
                    self._managers.sweep()
            self._follow(subnet)
            now = time.monotonic()
            if now >= next_copy and self._counters.copy(subnet):
                self._partitions.enforce()
                next_copy = now + _COPY_COUNTERS_S
            if now >= next_chores:
                self._simulator.free_dead_clients(lambda pid, _: not Path("/proc", pid).exists())
                next_chores = now + _CHORES_S

    def _await(self, failure: str, condition: Callable[[Subnet], bool]) -> None:
        if not wait_until(lambda: condition(self._simulator.subnet()), 30):
            raise LabError(failure)

    def _follow(self, subnet: Subnet) -> None:
        if subnet is not self._subnet:
            self._shapers.follow(subnet)
            self._plane.follow(subnet)
            self._subnet = subnet

    def _status(self) -> dict[str, Any]:
        subnet = self._subnet
        return {
            "subnet_managers": self._managers.roles(),
            "cables_down": {
                str(cable): ", ".join(f"{subnet.ports[end].logical}/{subnet.ports[end].physical}" for end in cable)
                for cable in self._topology.cables
                if not all(subnet.ports[end].is_active for end in cable)
            },
            "impairments": [
                *self._wire.effects(),
                *(f"{port} is not in the partition {layout.PKEY:#06x}" for port in sorted(self._partitions.outsiders)),
                *(
                    f"{cable} runs at {rate_gbps:g} Gb/s"
                    for cable in self._topology.cables
                    if (rate_gbps := subnet.ports[cable.a].rate_gbps) != self._topology.rate_gbps
                ),
            ],
        }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("topology")
    parser.add_argument("preload")
    parser.add_argument("logs", type=Path)
    parser.add_argument("--sweep-on-change", action="store_true")
    arguments = parser.parse_args()
    end_with_owner()
    try:
        firmware = Firmware(
            TOPOLOGIES[arguments.topology], arguments.preload, arguments.logs, arguments.sweep_on_change
        )
        firmware.bring_up()
        print("ready", flush=True)
        firmware.run()
    except LabError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
