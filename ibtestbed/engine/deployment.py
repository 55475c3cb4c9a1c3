"""The playbooks of a run: they deploy the agents, and undo what was left."""

import json
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ibtestbed import agent, paths
from ibtestbed.engine.ansible import Ansible, Results, imported
from ibtestbed.errors import LabError


def pack_agent(archive: Path) -> None:
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr(zipfile.ZipInfo("__main__.py"), "from agent.main import main\nmain()\n")
        for source in sorted(Path(agent.__file__).parent.rglob("*.py")):
            name = source.relative_to(Path(agent.__file__).parents[1]).as_posix()
            packed.writestr(zipfile.ZipInfo(name), source.read_bytes())


def deploy(ansible: Ansible, hosts: Sequence[str]) -> list[str]:
    """Also undoes what an earlier run left injected, and returns those ports."""
    with tempfile.TemporaryDirectory(prefix="ibtestbed-") as folder:
        archive = Path(folder, "agent.pyz")
        pack_agent(archive)
        variables = {
            "ibtestbed_deploy_hosts": hosts,
            "ibtestbed_agent_archive": str(archive),
            "ibtestbed_agent_sessions": "over",
            "ibtestbed_workload_files": sorted(map(str, (paths.DATA / "workloads").glob("*.py"))),
        }
        return _reverted(ansible.play([imported("deploy.yml"), imported("recover.yml")], variables))


def recover(ansible: Ansible, live_too: bool) -> list[str]:
    """Undo what the nodes' journals still hold, and return those ports. ``live_too`` ends a running campaign."""
    return _reverted(
        ansible.play([imported("recover.yml")], {"ibtestbed_agent_sessions": "all" if live_too else "over"})
    )


def _reverted(results: Results) -> list[str]:
    reports = {
        host: json.loads(result["stdout"]) for host, result in results if result.get("changed") and "cmd" in result
    }
    if stuck := [f"On {host}, {problem}" for host, report in reports.items() for problem in report["stuck"]]:
        raise LabError("\n".join(["A fault is still injected. `ibtestbed recover` tries again.", *stuck]))
    return [site for report in reports.values() for site in report["reverted"]]
