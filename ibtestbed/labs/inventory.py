"""All that Ansible needs in order to reach a lab's hosts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

GROUP = "ibtestbed_nodes"  # The hosts that a command acts on. A user's inventory may list many more.


@dataclass(frozen=True)
class Inventory:
    files: tuple[str, ...] = ()  # The user's.
    groups: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)  # Ours: hosts and variables.
    options: tuple[str, ...] = ()  # For ansible-playbook.
    answers: Mapping[str, str] = field(default_factory=dict, repr=False)  # To its prompts, by pattern.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    connection_plugin: Path | None = None  # A lab that has its own does not read the user's Ansible configuration.

    def acting_on(self, hosts: Mapping[str, Mapping[str, Any]]) -> Self:
        return replace(self, groups={**self.groups, GROUP: hosts})

    def without_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[secret]")
        return text
