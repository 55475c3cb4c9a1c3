"""The commands that look after the lab."""

import enum
import os
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from ibtestbed import paths
from ibtestbed.cli.output import out
from ibtestbed.errors import InputError, unknown
from ibtestbed.fabric.builtin import DEFAULT, TOPOLOGIES
from ibtestbed.labs.twin import install, lifecycle, requirements

app = typer.Typer(no_args_is_help=True, help="Keep a lab up between commands.", rich_markup_mode=None)


class LabKind(enum.StrEnum):
    TWIN = "twin"


LabOption = Annotated[LabKind, typer.Option("--lab", help="The kind of lab.")]


def setup(
    tests: Annotated[bool, typer.Option("--tests", help="Also install what the test suite needs.")] = False,
) -> None:
    """Install the system packages that the twin needs. No service is started or enabled."""
    if packages := install.needed(tests):
        out.print(f"Installing with apt-get, as root: {' '.join(packages)}")
        out.print("Their services will be neither started nor enabled.")
        install.install(packages)
    requirements.check()
    out.print("The twin has all that it needs. Nothing else needs root.")


def recover(lab: LabOption = LabKind.TWIN) -> None:
    """Undo whatever is still injected."""
    from ibtestbed.engine.ansible import Ansible

    standing = lifecycle.find()
    if standing is None:
        out.print("No lab is up, so nothing is injected.")
        return
    reverted = Ansible(standing, paths.home() / "recover.log").recover()
    out.print(f"Reverted: {', '.join(reverted)}" if reverted else "Nothing was injected.")


@app.command()
def up(
    topology: Annotated[str, typer.Option(help="A built-in topology.")] = DEFAULT,
    sweep_on_change: Annotated[
        bool,
        typer.Option("--sweep-on-change", help="Make OpenSM sweep after each link change, trap or no trap."),
    ] = False,
    lab: LabOption = LabKind.TWIN,
) -> None:
    """Start a twin, and the private InfluxDB, that stay up."""
    from ibtestbed.store import influx_server

    if topology not in TOPOLOGIES:
        raise InputError(unknown("topology", topology, TOPOLOGIES))
    server = influx_server.find()
    if lifecycle.find():
        out.print("A twin was up already, and is left as it is.")
    else:
        lifecycle.up(TOPOLOGIES[topology], sweep_on_change)
    if server is None:
        influx_server.start_private(tethered=False)
    status()


@app.command()
def status() -> None:
    """Show the lab's nodes, subnet managers, and any cable that is not healthy."""
    from ibtestbed.store import influx_server

    lab = lifecycle.find()
    if lab is None:
        out.print("No lab is up. `ibtestbed lab up` starts one.")
        return
    state, topology = lifecycle.status(lab), lab.topology
    out.print(f"Lab: {lab.name}, up, with topology {topology.name}")
    out.print(f"Compute: {', '.join(topology.compute)}")
    out.print(f"Switches: {', '.join(switch.name for switch in topology.switches)}")
    out.print(f"Subnet managers: {', '.join(f'{name} {role}' for name, role in state.subnet_managers.items())}")
    out.print(f"Cables: {len(topology.cables) - len(state.cables_down)} of {len(topology.cables)} Active")
    for problem in [*(f"{cable} is {ends}" for cable, ends in state.cables_down.items()), *state.losses]:
        out.print(f"  {problem}")
    if server := influx_server.find():
        out.print(f"InfluxDB: {server.url}, database {server.bucket}")


@app.command("exec", context_settings={"ignore_unknown_options": True})
def execute(node: str, command: list[str]) -> None:
    """Run a command on a node, as in: lab exec node1 -- ibstat"""
    standing = lifecycle.find()
    topology = standing.topology if standing else TOPOLOGIES[DEFAULT]
    if node not in (hosts := [adapter.name for adapter in topology.adapters]):
        raise InputError(unknown("host", node, hosts))
    # The command ends with this one, however this one ends, and starts in the same folder.
    argv = ["setpriv", "--pdeathsig", "KILL", "env", f"--chdir={Path.cwd()}", "--", *command]
    if standing:
        entered = standing.hosts[node].command(argv)
        os.execvp(entered[0], entered)
    with lifecycle.standing_or_throwaway(topology) as lab:
        raise typer.Exit(subprocess.run(lab.hosts[node].command(argv), check=False).returncode)


@app.command()
def down() -> None:
    """End the twin and the private InfluxDB. InfluxDB's data is kept."""
    from ibtestbed.store import influx_server

    was_up = lifecycle.down()
    influx_server.stop_private()
    out.print("The lab is down." if was_up else "No lab was up.")
