"""What the engine knows of a lab: its fabric, and an Ansible inventory of its hosts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ibtestbed.fabric.topology import Topology


@dataclass(frozen=True)
class Host:
    name: str
    enter: tuple[str, ...]  # Put before a command to run it on the host.
    address: str  # On the management network.
    interface: str  # The IPoIB interface that jobs use.
    python: str
    folder: str  # Holds the agent, the workloads and the undo journal.
    fork_server: str  # A socket; hosts that share a machine share one.
    shares_cores: bool  # The job must give way to the injector.

    def command(self, argv: Sequence[str]) -> list[str]:
        return [*self.enter, *argv]


@dataclass(frozen=True)
class Lab:
    name: str
    topology: Topology
    hosts: Mapping[str, Host]
    capabilities: tuple[str, ...]
    connection_plugin: Path
    caveats: tuple[str, ...]  # What is emulated, in sentences for the report.
    versions: Mapping[str, str]

    def inventory(self) -> dict[str, Any]:
        hosts = {
            host.name: {
                "ansible_python_interpreter": host.python,
                "ansible_remote_tmp": f"{host.folder}/tmp",
                "ibtestbed_enter": list(host.enter),
                "ibtestbed_folder": host.folder,
            }
            for host in self.hosts.values()
        }
        groups = {"compute": self.topology.compute, "subnet_managers": self.topology.subnet_managers}
        return {
            "all": {
                "vars": {
                    "ansible_connection": self.connection_plugin.stem,
                    "ibtestbed_capabilities": list(self.capabilities),
                },
                "hosts": hosts,
                "children": {group: {"hosts": dict.fromkeys(names)} for group, names in groups.items()},
            }
        }
