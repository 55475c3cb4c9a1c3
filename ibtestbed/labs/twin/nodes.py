"""Makes each node look like a host: its name, its neighbours' names, and the tools on its PATH."""

import os
import shlex
import sys
from pathlib import Path

from ibtestbed.agent.programs import TWIN_TOOLS
from ibtestbed.fabric.topology import Topology
from ibtestbed.labs.twin import layout
from ibtestbed.labs.twin.netfile import simulated_name
from ibtestbed.labs.twin.programs import run
from ibtestbed.paths import find_program

_TOOLS = """dump_fts ibaddr ibcacheedit ibccconfig ibccquery iblinkinfo ibnetdiscover ibping ibportstate
ibqueryerrors ibroute ibstat ibsysstat ibtracert perfquery saquery sminfo smpdump smpquery vendstat"""
TOOLS = tuple(_TOOLS.split())
_LOCKS = {
    "ibportstate": layout.PORT_LOCK,
    "perfquery": layout.COUNTER_LOCK,
    "ibqueryerrors": layout.COUNTER_LOCK,
}
_HOSTS, _ADAPTERS = layout.RUN / "hosts", layout.RUN / "adapters"


def _script(path: Path, *lines: str) -> None:
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)


def furnish(preload: str) -> None:
    for folder in (layout.BIN, layout.RUN / "uts", layout.RUN / "tools", _ADAPTERS, layout.NODE_FOLDERS):
        folder.mkdir(parents=True)
    _HOSTS.write_text("127.0.0.1 localhost\n")
    run("mount", "--bind", str(_HOSTS), "/etc/hosts")
    _script(
        layout.ENTER,
        f'node="$1" && shift && read -r SIM_HOST <"{_ADAPTERS}/$node"',
        f'export SIM_HOST {TWIN_TOOLS}="{layout.BIN}" PATH="{layout.BIN}:$PATH:/usr/sbin:/sbin"',
        f'exec nsenter --net="{layout.namespace("$node")}" --uts="{layout.RUN}/uts/$node" -- "$@"',
    )
    _script(layout.PYTHON, f'exec {shlex.quote(sys.executable)} "$@"')
    client = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("ibtwin.py")), str(layout.CONTROL_SOCKET)])
    _script(layout.BIN / "ibtwin", f'exec {client} "$@"')
    # ibsim's sockets belong to the fabric's network namespace, and its clients write into their working folder.
    fabric = f"nsenter --net=/proc/{os.getpid()}/ns/net --wd={layout.RUN}/tools env LD_PRELOAD={shlex.quote(preload)}"
    _script(layout.AS_A_TOOL, f'exec {fabric} IBTESTBED_MAD_LOCK={layout.COUNTER_LOCK} "$@"')
    for tool in TOOLS:
        if program := find_program(tool):
            lock = f"flock --shared --no-fork {_LOCKS[tool]} " if tool in _LOCKS else ""
            _script(layout.BIN / tool, f'exec {lock}{fabric} {shlex.quote(program)} "$@"')


def name(topology: Topology, host: str) -> None:
    (uts := layout.RUN / "uts" / host).touch()
    run("unshare", f"--uts={uts}", "hostname", host.replace("_", "-").strip("-") or "host")
    (_ADAPTERS / host).write_text(f"{simulated_name(topology.by_name[topology.job_port(host).node])}\n")
    # PyTorch looks its peers up by their IPv4-mapped address.
    management = layout.address(topology, host, 0)
    lines = [f"{management} {host}", f"::ffff:{management} {host}-mapped"]
    for rail, port in enumerate(topology.rails(host), 1):
        lines.append(f"{layout.address(topology, host, rail)} {host}-{layout.interface(topology, port)}")
    with _HOSTS.open("a") as hosts:
        hosts.writelines(f"{line}\n" for line in lines)
