"""Has systemd see a fault undone after the job's cgroup is killed, or the node reboots.

``manager`` is ``system`` for root, ``user`` for a user whose own manager lingers, and ``none`` where there is neither.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import zlib
from pathlib import Path

from . import programs
from .folder import Folder, flush

_UNIT = """\
# Written by ibtestbed. It does nothing unless a fault was in place when the node went down.
[Unit]
Description=Undo ibtestbed's faults
ConditionPathExistsGlob={undo}/*.json
After=network.target rdma-hw.target openibd.service
StartLimitIntervalSec=0

[Service]
Environment="PATH={path}"
ExecStart="{command}"
Restart=on-failure
RestartSec=10
"""


def outside_the_job(manager: str) -> list[str]:
    """Put before a command, to run it with the system's PATH, and in a cgroup of its own if there is a manager."""
    path = f"PATH={programs.system_path()}"
    if manager == "none":
        return ["/usr/bin/env", *(f"--unset={name}" for name in programs.SEARCHED), path]
    os.environ.setdefault("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    properties = ["Restart=on-failure", "KillMode=mixed", "After=network.target"]
    # Not --wait, which needs a user's D-Bus: a server may have none.
    options = ["--quiet", "--collect", "--description=ibtestbed's watchdog"]
    program = shutil.which("systemd-run", path=programs.system_path()) or "systemd-run"
    return [program, f"--{manager}", *options, f"--setenv={path}", *(f"--property={each}" for each in properties)]


def replay_at_boot(manager: str, folder: Folder) -> None:
    if manager == "none":
        return
    units = Path("/etc/systemd/system") if manager == "system" else Path.home() / ".config/systemd/user"
    wants = units / ("multi-user.target.wants" if manager == "system" else "default.target.wants")
    # Nodes that share a home folder share its units, so the name tells their contents apart.
    text = _UNIT.format(undo=folder.undo, path=programs.system_path(), command='" "'.join(folder.command("replay")))
    unit = units / f"ibtestbed-undo-{zlib.crc32(text.encode()):08x}.service"
    wants.mkdir(parents=True, exist_ok=True)
    unit.write_text(text)
    with contextlib.suppress(FileExistsError):
        (wants / unit.name).symlink_to(unit)
    for path in (unit, units, wants, folder.root, *folder.root.glob("*.pyz"), *folder.root.glob("*.conf")):
        flush(path)
