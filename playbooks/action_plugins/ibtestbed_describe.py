"""Writes down, on the controller, how Ansible would reach a host, and the host's settings. It opens no connection."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleError
from ansible.plugins.action import ActionBase

_SSH = """host port remote_user password private_key_file host_key_checking timeout
ssh_executable ssh_args ssh_common_args ssh_extra_args"""


class ActionModule(ActionBase):  # type: ignore[misc]
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        name, connection, become = task_vars["inventory_hostname"], self._connection, self._connection.become
        wanted = [key for key in self._task.args["settings"] if key in task_vars]
        description = {
            "name": name,
            "groups": {group: task_vars["groups"][group].index(name) for group in task_vars["group_names"]},
            "connection": connection.transport,
            "ssh": {key: connection.get_option(key) for key in _SSH.split()} if connection.transport == "ssh" else None,
            "become": become and {key: become.get_option(f"become_{key}") for key in ("exe", "user", "pass")},
            "become_method": become and become.name,
            "variables": [key for key in task_vars if key != "ibtestbed_describe"],
            "settings": {key: self._templar.resolve_variable_expression(key) for key in wanted},
        }
        if name == task_vars["ansible_play_hosts_all"][0]:
            description["inventory"] = {"groups": task_vars["groups"], "vaults": self._open_vaults()}
        with Path(self._task.args["file"]).open("ab", buffering=0) as file:
            file.write(json.dumps(description, default=str).encode() + b"\n")
        return {"changed": False}

    def _open_vaults(self) -> dict[str, str]:
        """The text of each encrypted file. One that no host needs may have another password."""
        texts = {}
        for file in self._task.args["vaults"]:
            with contextlib.suppress(AnsibleError):
                texts[file] = self._loader.get_text_file_contents(file)
        return texts
