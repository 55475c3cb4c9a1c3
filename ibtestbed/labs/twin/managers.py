"""The master and standby OpenSM."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.dump import Subnet
from ibtestbed.slot import wait_until

# OpenSM's own timers would make a standby wait a minute.
_CONFIG = """\
sm_priority {priority}
sminfo_polling_timeout 500
polling_retry_number 2
force_log_flush TRUE
accum_log_file FALSE
log_max_size 16
"""
_TAKEOVER_LIMIT_S = 4.0
_SILENT = "not answering"


class SubnetManagers:
    def __init__(self, topology: Topology, preload: str, logs: Path) -> None:
        self._names = topology.subnet_managers
        self._preload = preload
        self._logs = logs
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._last_led = time.monotonic()

    def start(self, name: str) -> None:
        folder = layout.RUN / "opensm" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "opensm.conf").write_text(_CONFIG.format(priority=15 - self._names.index(name)))
        own = {
            "LD_PRELOAD": self._preload,
            "SIM_HOST": name,
            "OSM_CACHE_DIR": str(folder),
            "OSM_TMP_DIR": str(folder),
        }
        # The partitions file is named so that the host's own is not read.
        argv = [
            "opensm",
            "-F",
            "opensm.conf",
            "-P",
            "partitions.conf",
            "-f",
            str(self._logs / f"opensm-{name}.log"),
        ]
        self._processes[name] = subprocess.Popen(
            argv, cwd=folder, env=os.environ | own, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )

    def join(self, name: str, subnet: Subnet) -> None:
        """Start a standby, with the others paused until it answers.

        OpenSM ignores a query that comes before it has found its own port. On hardware the query would
        time out, but ibsim has no timeouts, and the master that sent it would never finish its sweep.
        """
        self._signal(signal.SIGSTOP)
        self.start(name)
        wait_until(lambda: self._role(name, subnet) != _SILENT, 30)
        self._signal(signal.SIGCONT)

    def roles(self, subnet: Subnet) -> dict[str, str]:
        """Each one's answer to ``sminfo`` from its own host: master, standby, stopped, ..."""
        return {name: self._role(name, subnet) for name in self._names}

    def sweep(self) -> None:
        self._signal(signal.SIGHUP)

    def watch(self, subnet: Subnet) -> None:
        """Under ibsim a standby hangs if the master dies during a poll; a restart cures it."""
        alive = [name for name, process in self._processes.items() if process.poll() is None]
        own = [subnet.ports[Port(name, 1)] for name in alive]
        if not alive or any(port.lid == port.sm_lid for port in own):
            self._last_led = time.monotonic()
        elif time.monotonic() - self._last_led > _TAKEOVER_LIMIT_S:
            self._processes[alive[0]].kill()
            self._processes[alive[0]].wait()
            self.start(alive[0])
            self._last_led = time.monotonic()

    def _signal(self, number: int) -> None:
        for process in self._processes.values():
            process.send_signal(number)

    def _role(self, name: str, subnet: Subnet) -> str:
        if name not in self._processes or self._processes[name].poll() is not None:
            return "stopped"
        argv = [str(layout.ENTER), name, "sminfo", "-t", "100", str(subnet.ports[Port(name, 1)].lid)]
        answer = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
        state = re.search(r"SMINFO_(\w+)", answer)
        return state[1].lower() if state else _SILENT
