"""Makes each node look like a host: its name, its neighbours' names, and the tools on its PATH."""

import os
import shlex
import sys
from pathlib import Path

from ibtestbed.fabric.topology import Topology
from ibtestbed.labs.twin import layout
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


def _script(path: Path, *lines: str) -> None:
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)


def furnish(topology: Topology, preload: str) -> None:
    for folder in (layout.BIN, layout.RUN / "uts", layout.RUN / "tools", layout.NODE_FOLDERS):
        folder.mkdir(parents=True)
    hosts = ["127.0.0.1 localhost"]
    for node in topology.adapters:
        (uts := layout.RUN / "uts" / node.name).touch()
        run("unshare", f"--uts={uts}", "hostname", node.name)
        # PyTorch looks its peers up by their IPv4-mapped address.
        management = layout.address(topology, node.name, 0)
        hosts += [f"{management} {node.name}", f"::ffff:{management} {node.name}-mapped"]
        for port in topology.ports_of(node.name):
            address = layout.address(topology, node.name, port.number)
            hosts.append(f"{address} {node.name}-{layout.interface(topology, port)}")
    (layout.RUN / "hosts").write_text("\n".join([*hosts, ""]))
    run("mount", "--bind", str(layout.RUN / "hosts"), "/etc/hosts")

    _script(
        layout.ENTER,
        f'export SIM_HOST="$1" PATH="{layout.BIN}:$PATH:/usr/sbin:/sbin"',
        "shift",
        f'exec nsenter --net="{layout.namespace("$SIM_HOST")}" --uts="{layout.RUN}/uts/$SIM_HOST" -- "$@"',
    )
    _script(layout.PYTHON, f'exec {shlex.quote(sys.executable)} "$@"')
    client = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("ibtwin.py")), str(layout.CONTROL_SOCKET)])
    _script(layout.BIN / "ibtwin", f'exec {client} "$@"')
    # ibsim's sockets belong to the fabric's network namespace, and its clients write into their working folder.
    fabric = f"nsenter --net=/proc/{os.getpid()}/ns/net --wd={layout.RUN}/tools"
    for tool in TOOLS:
        if program := find_program(tool):
            lock = f"flock --shared --no-fork {_LOCKS[tool]} " if tool in _LOCKS else ""
            real = shlex.join(["env", f"LD_PRELOAD={preload}", program])
            _script(layout.BIN / tool, f'exec {lock}{fabric} {real} "$@"')
