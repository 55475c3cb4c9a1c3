"""The playbooks of a run: they deploy the agents, arm the faults, and undo what was left."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ibtestbed import agent, paths
from ibtestbed.campaign.plan import Trial
from ibtestbed.engine.ansible import Ansible, Results, imported
from ibtestbed.errors import LabError
from ibtestbed.labs.lab import Lab


def armed_name(trial: Trial, number: int) -> str:
    """The name under which an agent keeps a fault's commands. A scenario's repeats share it."""
    return f"s{hashlib.sha256(trial.scenario.encode()).hexdigest()[:16]}_f{number}"


def pack_agent(archive: Path) -> None:
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr(zipfile.ZipInfo("__main__.py"), "from agent.main import main\nmain()\n")
        for source in sorted(Path(agent.__file__).parent.glob("*.py")):
            packed.writestr(zipfile.ZipInfo(f"agent/{source.name}"), source.read_bytes())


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


def arm(ansible: Ansible, lab: Lab, trials: Sequence[Trial]) -> None:
    """Hand every fault's commands to its hosts' agents, in one play for each kind and host."""
    faults = {armed_name(trial, number): fault for trial in trials for number, fault in enumerate(trial.faults)}
    groups: dict[tuple[str, str], list[dict[str, object]]] = {}
    for name, fault in faults.items():
        for variant, each in enumerate(fault.variants):
            for number, site in enumerate(each.sites):
                # This is what a fault's playbook knows as `site`.
                described = {
                    "id": f"{name}_{number}",
                    "fault": name,
                    "parameters": fault.parameters,
                    "variant": variant,
                    "stage": site.stage,
                    "port": str(site.port),
                    "number": str(site.port.number),
                    "route": ",".join(map(str, site.route)),
                    "via": lab.hosts[site.host].via(lab.topology, site.via) if site.via else [],
                }
                groups.setdefault((fault.kind, site.host), []).append(described)
    plays = [
        imported(f"faults/{kind}.yml") | {"vars": {"ibtestbed_arm": f"{{{{ ibtestbed_arms[{number}] }}}}"}}
        for number, (kind, _) in enumerate(groups)
    ]
    arms = [
        {"host": name, "sudo": host.sudo, "guard": host.guard, "patience_s": lab.link_up_s, "sites": sites}
        for (_, name), sites in groups.items()
        if (host := lab.hosts[name])
    ]
    if plays:
        ansible.play(plays, {"ibtestbed_arms": arms})


def recover(ansible: Ansible, live_too: bool) -> list[str]:
    """Undo what the nodes' journals still hold, and return those ports. ``live_too`` ends a running campaign."""
    return _reverted(
        ansible.play([imported("recover.yml")], {"ibtestbed_agent_sessions": "all" if live_too else "over"})
    )


def _reverted(results: Results) -> list[str]:
    reports = {
        host: json.loads(result["stdout"]) for host, result in results if result.get("changed") and "cmd" in result
    }
    if stuck := [f"on {host}, {problem}" for host, report in reports.items() for problem in report["stuck"]]:
        raise LabError(f"A fault is still injected: {'; '.join(stuck)}. `ibtestbed recover` tries again.")
    return [site for report in reports.values() for site in report["reverted"]]
