"""Finds a fault's programs beforehand, so that its undo looks in no folder that may lie behind the cut cable.

A login's PATH often starts in the home folder, and a search of a mount that does not answer waits for ever.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
from pathlib import Path

from .mounts import network_mount

TWIN_TOOLS = "IBTESTBED_TWIN_TOOLS"  # The twin sets it, to the folder of the tools that reach its simulated fabric.
# Each of these has the loader, a shell or Python look in folders of the login's choice.
SEARCHED = ("LD_LIBRARY_PATH", "LD_PRELOAD", "BASH_ENV", "ENV", "PYTHONPATH", "PYTHONHOME", "LOCPATH", "NLSPATH")


@functools.cache
def system_path() -> str:
    """The system's own folders. Some clusters share /usr/local among their nodes, and there it is left out."""
    twin = [os.environ[TWIN_TOOLS]] if TWIN_TOOLS in os.environ else []
    local = [folder for folder in ("/usr/local/sbin", "/usr/local/bin") if not network_mount(folder)]
    return ":".join([*twin, *local, "/usr/sbin", "/usr/bin", "/sbin", "/bin"])


def system_environment() -> dict[str, str]:
    """This process's environment, without the folders that the login added."""
    return {**{name: value for name, value in os.environ.items() if name not in SEARCHED}, "PATH": system_path()}


def locate(name: str) -> str:
    """The full path of a program on the login's PATH. Raises ValueError if an undo could not rely on it."""
    if not (found := shutil.which(name)):
        raise ValueError(f"{name} is not installed on this node")
    program = str(Path(found).absolute())
    # The twin cuts no real cable, and the agent's own Python was judged when the campaign was planned.
    if TWIN_TOOLS not in os.environ and program != sys.executable and (mount := network_mount(program)):
        raise ValueError(
            f"{program} is on the network mount {mount}, which a fault may cut off. "
            "Use a copy on the node's own disk, or take that folder off the login's PATH"
        )
    return program
