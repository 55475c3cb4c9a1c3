"""Starts, finds and ends the twin from outside its namespaces."""

import json
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ibtestbed import paths
from ibtestbed.errors import LabError
from ibtestbed.fabric.builtin import TOPOLOGIES
from ibtestbed.fabric.scope import SPEEDS, Equipment, Manager, Outlet, Scope
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs import holder
from ibtestbed.labs.inventory import Inventory
from ibtestbed.labs.lab import Host, Lab, node_variables
from ibtestbed.labs.shell import Shell
from ibtestbed.labs.twin import layout, requirements
from ibtestbed.labs.twin.netfile import RATE

_CAPABILITIES = "ibportstate retrain wire flood twin_manager partitions twin_adapter signal flips playbook"


@dataclass(frozen=True)
class Status:
    subnet_managers: dict[str, str]
    cables_down: dict[str, str]
    impairments: list[str]


def scope(topology: Topology) -> Scope:
    outlets = {
        port: Outlet(
            host=port.node,
            rate_bps=topology.rate_gbps * 1e9 / layout.RATE_SCALE,
            interface=layout.interface(topology, port),
            address=layout.address(topology, port.node, port.number),
            pkey=layout.PKEY,
        )
        for port in topology.adapter_ports
    }
    equipment = dict.fromkeys(topology.operators, Equipment()) | {
        name: Equipment(manager=Manager("", str(layout.partitions_file(name)), Port(name, 1), is_master=not place))
        for place, name in enumerate(topology.subnet_managers)
    }
    return Scope(_CAPABILITIES.split(), topology, outlets=outlets, equipment=equipment, speeds=SPEEDS[3:6])


def find() -> Lab | None:
    """The twin that is up, if any."""
    facts = holder.standing("twin")
    return describe(TOPOLOGIES[facts["topology"]], facts["pid"], facts["versions"]) if facts else None


def describe(topology: Topology, pid: int | None, versions: Mapping[str, str]) -> Lab:
    """With no process, it is a twin that has yet to be started, and no command can enter it."""
    enter = ("nsenter", f"--target={pid}", "--user", "--mount", "--pid", "--preserve-credentials")
    hosts = {
        node.name: Host(
            name=node.name,
            shell=Shell((*enter, str(layout.ENTER), node.name)),
            address=layout.address(topology, node.name, 0),
            interface="ib0",
            python=str(layout.PYTHON),
            job_python=str(layout.PYTHON),
            folder=str(layout.NODE_FOLDERS / node.name),
            fork_server=str(layout.RUN / "fork-server"),
            shares_cores=True,
        )
        for node in topology.adapters
    }
    caveats = (
        "This ran on the twin: OpenSM, the InfiniBand tools, PyTorch and the packets are real, the hardware is not.",
        f"Links run at 1/{layout.RATE_SCALE} of their {topology.rate_gbps:g} Gb/s, and all nodes share one machine's "
        "cores, so compare times with the baseline and not with hardware.",
        "The job uses TCP, which retries with back-off. An RDMA queue pair would retry at a fixed interval, then fail.",
    )
    return Lab(
        name="twin",
        topology=topology,
        rates=dict.fromkeys(topology.cables, RATE),
        hosts=hosts,
        scope=scope(topology),
        inventory=_inventory(topology, hosts.values()),
        caveats=caveats,
        versions=versions,
        lease_s=3.0,
        link_up_s=10.0,
        is_local=True,
    )


def _inventory(topology: Topology, hosts: Iterable[Host]) -> Inventory:
    plugin = Path(__file__).parent / "connection_plugins" / "ibtestbed_twin.py"
    variables = {
        host.name: {
            **node_variables(host.python, host.folder),
            "ansible_connection": plugin.stem,
            "ansible_remote_tmp": f"{host.folder}/tmp",
            "ibtestbed_enter": list(host.shell.enter),
        }
        for host in hosts
    }
    groups = {"compute": topology.compute, "subnet_managers": topology.subnet_managers}
    members: dict[str, Any] = {group: {name: {} for name in names} for group, names in groups.items()}
    return Inventory(groups=members, connection_plugin=plugin).acting_on(variables)


def up(topology: Topology, sweep_on_change: bool = False) -> None:
    """Start a twin that outlives this process."""
    holder.let_go(_start(topology, sweep_on_change))


@contextmanager
def standing_or_throwaway(topology: Topology) -> Iterator[Lab]:
    """The twin that is up, else one that ends with this block, or with this process."""
    with nullcontext() if find() else _start(topology, sweep_on_change=False):
        gone = LabError(f"The twin ended while it was in use. Its logs are in {holder.slot().folder}.")
        if not (lab := find()):
            raise gone
        try:
            yield lab
        except LabError:
            if not find():
                raise gone from None
            raise


def status(lab: Lab) -> Status:
    command = next(iter(lab.hosts.values())).command(["ibtwin", "status"])
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise LabError(f"The twin does not answer: {answer.stderr.strip()}. Run `ibtestbed lab down`.")
    return Status(**json.loads(answer.stdout))


def _start(topology: Topology, sweep_on_change: bool) -> "subprocess.Popen[bytes]":
    requirements.check()
    arguments = [topology.name, str(requirements.preload_library()), str(holder.slot().folder)]
    arguments += ["--sweep-on-change"] if sweep_on_change else []
    return holder.start("twin", arguments, lambda: {"topology": topology.name, "versions": _versions()})


def _versions() -> dict[str, str]:
    """Of the system packages, where dpkg knows them."""
    if not (dpkg := paths.find_program("dpkg-query")):
        return {}
    argv = [dpkg, "--show", "--showformat=${Package} ${Version}\n", *requirements.PROGRAMS]
    listing = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
    return {name: version for name, _, version in (line.partition(" ") for line in listing.splitlines())}
