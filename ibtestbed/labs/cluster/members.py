"""An inventory's hosts, as Ansible describes them, and the way to each."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ibtestbed.errors import InputError
from ibtestbed.labs.cluster.settings import Settings, read_settings
from ibtestbed.labs.shell import Shell

GROUPS = ("compute", "subnet_managers", "monitoring")


@dataclass(frozen=True)
class Member:
    name: str
    groups: Mapping[str, int]  # With its place in each.
    login: Shell
    root: Shell | None  # Where the inventory says `become`.
    settings: Settings
    secrets: tuple[str, ...] = field(repr=False)

    @property
    def is_on_fabric(self) -> bool:
        return "compute" in self.groups or "subnet_managers" in self.groups


def in_group(members: Sequence[Member], group: str) -> list[Member]:
    return sorted((member for member in members if group in member.groups), key=lambda member: member.groups[group])


def read_member(description: Mapping[str, Any]) -> Member:
    name, ssh, become = description["name"], description["ssh"], description["become"]
    if description["connection"] not in ("ssh", "local"):
        raise InputError(f"{name} has the connection {description['connection']!r}. The lab needs ssh or local.")
    if become and (description["become_method"] != "sudo" or become["user"] not in (None, "root")):
        raise InputError(
            f"{name} becomes {become['user']} by {description['become_method']}. The lab needs root by sudo."
        )
    settings = read_settings(name, description["settings"], description["variables"])
    login = _ssh(ssh) if ssh else Shell()
    password = _password(become and become["pass"])
    root = login.as_root(become["exe"] or "sudo", password) if become else None
    key = [f"{settings.m_key:#x}", str(settings.m_key)] if settings.m_key else []
    secrets = [
        password,
        _password(ssh and ssh["password"]),
        settings.influxdb_password,
        settings.grafana_password,
        *key,
    ]
    # A short one would blot out ordinary words.
    return Member(name, description["groups"], login, root, settings, tuple(s for s in secrets if s and len(s) > 5))


def _password(value: object) -> str | None:
    return str(value).rstrip("\r\n") if value else None


def _ssh(options: Mapping[str, Any]) -> Shell:
    """The command that Ansible would use, but with a connection of its own. ssh keeps the first value of an option."""
    password = _password(options["password"])
    settings = {
        "ControlPath": "none",
        "BatchMode": "no" if password else "yes",
        "NumberOfPasswordPrompts": 1,
        "RequestTTY": "no",
        "StrictHostKeyChecking": None if options["host_key_checking"] else "no",
    }
    argv = [options["ssh_executable"], *(f"-o{key}={value}" for key, value in settings.items() if value)]
    argv += [
        word for key in ("ssh_args", "ssh_common_args", "ssh_extra_args") for word in shlex.split(options[key] or "")
    ]
    argv.append(f"-oConnectTimeout={options['timeout']}")
    for flag, key in [("-p", "port"), ("-l", "remote_user"), ("-i", "private_key_file")]:
        argv += [flag, str(options[key])] if options[key] else []
    askpass = {"SSH_ASKPASS": str(Path(__file__).with_name("askpass")), "SSH_ASKPASS_REQUIRE": "force"}
    env = {**askpass, "IBTESTBED_SSH_PASSWORD": password} if password else {}
    return Shell((*argv, "--", options["host"]), is_ssh=True, env=env)
