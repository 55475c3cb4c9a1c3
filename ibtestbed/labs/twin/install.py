"""Installs Debian packages without starting or enabling their services."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from ctypes.util import find_library
from pathlib import Path

from ibtestbed.errors import LabError
from ibtestbed.labs.twin import requirements
from ibtestbed.paths import find_program

_SERVERS = {"influxdb": "influxd", "bird2": "bird"}
_FOR_TESTS = {
    "chromium": "chromium",
    "victoria-metrics": "victoria-metrics",
    "openssh-server": "sshd",
    "sudo": "sudo",
    "datefudge": "datefudge",
    "iputils-ping": "ping",
    "apt-utils": "apt-ftparchive",
    "dnf": "dnf",
    "rpm": "rpmbuild",
    "createrepo-c": "createrepo_c",
    "gpg": "gpg",
    "gpg-agent": "gpg-agent",
}


def needed(for_tests: bool, also: Mapping[str, str]) -> list[str]:
    requirements.require_linux()
    others = _SERVERS | dict(also) | (_FOR_TESTS if for_tests else {})
    libraries = ["libatomic1"] if for_tests and not find_library("atomic") else []  # For Playwright's driver.
    return (
        requirements.missing_packages()
        + libraries
        + [package for package, program in others.items() if not find_program(program)]
    )


def install(packages: Sequence[str]) -> None:
    names = " ".join(packages)
    if not find_program("apt-get"):
        raise LabError(f"setup needs apt-get (Debian or Ubuntu). Install your system's equivalents of: {names}.")
    command = ["sh", str(Path(__file__).with_name("install.sh")), *packages]
    if os.geteuid() != 0:
        if not find_program("sudo"):
            raise LabError(f"Installing needs root, and there is no sudo. As root, run: {' '.join(command)}")
        command.insert(0, "sudo")
    if subprocess.run(command, check=False).returncode:
        raise LabError(f"Could not install {names}; the cause is printed above.")
