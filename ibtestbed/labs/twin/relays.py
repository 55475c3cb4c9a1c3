"""Puts a relay into each cable that needs one."""

import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ibtestbed.errors import LabError
from ibtestbed.fabric.topology import Cable, Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.counters import Counters
from ibtestbed.labs.twin.effects import Effect
from ibtestbed.labs.twin.programs import batch


class Relays:
    """For one thread at a time."""

    def __init__(self, topology: Topology, divert: Callable[[Port, bool], None], counters: Counters) -> None:
        self._topology = topology
        self._divert = divert
        self._counters = counters
        self._processes: dict[Cable, subprocess.Popen[str]] = {}

    def follow(self, effects: Mapping[str, Effect]) -> None:
        """Also counts what has been lost since the last call."""
        wanted = {effect.cable for effect in effects.values() if effect.is_relayed}
        for cable in wanted | set(self._processes):
            if is_new := cable not in self._processes:
                self._start(cable)
            self._tell(cable, effects)
            if is_new:
                self._divert(cable.a, True)
            elif cable not in wanted:
                self._divert(cable.a, False)
                self._processes.pop(cable).communicate()
                batch("ip", [f"link del {layout.relay_port(self._topology, cable.a)}"])

    def is_in(self, cable: Cable) -> bool:
        return cable in self._processes and self._processes[cable].poll() is None

    def _start(self, cable: Cable) -> None:
        port, shape = layout.relay_port(self._topology, cable.a), f"mtu {layout.MTU} gso_max_segs 1"
        batch("ip", [f"link add {port} up {shape} type veth peer name {port}x {shape}", f"link set {port}x up"])
        program = str(Path(__file__).with_name("relay.py"))
        argv = [sys.executable, "-IS", program, f"{port}x", layout.bridge_port(self._topology, cable.a)]
        self._processes[cable] = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _tell(self, cable: Cable, effects: Mapping[str, Effect]) -> None:
        process = self._processes[cable]
        if process.poll() is not None:
            return
        ways = [
            {
                name: {"seed": 2 * each.seed + end, "delay": each.delay or 0, "counts": not each.drop}
                | {"loss": (each.loss or each.drop) * (each.burst > 1), "burst": each.burst}
                | {"jitter": each.jitter, "distribution": each.distribution}
                for name, each in effects.items()
                if each.is_relayed and sender in each.senders
            }
            for end, sender in enumerate(cable)
        ]
        assert process.stdout
        print(json.dumps(ways), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise LabError(f"the relay in {cable} ended")
        for sender, (lost, size_bytes, errors) in zip(cable, json.loads(answer), strict=True):
            self._counters.lose(sender, lost, size_bytes)
            self._counters.add(self._topology.peer(sender), "PortRcvErrors", errors)
