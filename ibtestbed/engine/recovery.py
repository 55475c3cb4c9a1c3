"""Undoes whatever the nodes' journals still hold."""

import json

from ibtestbed.engine.ansible import Ansible
from ibtestbed.errors import LabError


def recover(ansible: Ansible) -> list[str]:
    """The ports that were put back."""
    reports = {host: json.loads(printed) for host, printed in ansible.recover().items()}
    if stuck := [f"on {host}, {problem}" for host, report in reports.items() for problem in report["stuck"]]:
        raise LabError(f"A fault is still injected: {'; '.join(stuck)}. `ibtestbed recover` tries again.")
    return [site for report in reports.values() for site in report["reverted"]]
