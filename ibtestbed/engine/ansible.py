"""The one place that calls ansible-runner."""

import hashlib
import json
import os
import sys
import tempfile
import threading
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ansible_runner
import yaml

from ibtestbed import agent, paths
from ibtestbed.campaign.plan import PlannedFault, Trial
from ibtestbed.errors import LabError
from ibtestbed.labs.lab import Lab

Results = list[tuple[str, dict[str, Any]]]


def _as_data(value: object) -> object:
    """Ansible runs any string that it is handed as a template, unless it is marked."""
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item) for item in value]
    return {"__ansible_unsafe": value} if isinstance(value, str) else value


def armed_name(trial: Trial, number: int) -> str:
    """The name under which an agent keeps a fault's commands. A scenario's repeats share it."""
    return f"s{hashlib.sha256(trial.scenario.encode()).hexdigest()[:16]}_f{number}"


class Ansible:
    def __init__(self, lab: Lab, log: Path) -> None:
        self._lab = lab
        self._log = log

    def deploy(self, hosts: Sequence[str]) -> list[str]:
        """Also undoes what an earlier run left injected, and returns those ports."""
        with tempfile.TemporaryDirectory(prefix="ibtestbed-") as folder:
            archive = Path(folder, "agent.pyz")
            with zipfile.ZipFile(archive, "w") as packed:
                packed.writestr("__main__.py", "from agent.main import main\nmain()\n")
                for source in sorted(Path(agent.__file__).parent.glob("*.py")):
                    packed.writestr(zipfile.ZipInfo(f"agent/{source.name}"), source.read_bytes())
            variables = {
                "ibtestbed_deploy_hosts": hosts,
                "ibtestbed_agent_archive": str(archive),
                "ibtestbed_workload_files": sorted(map(str, (paths.DATA / "workloads").glob("*.py"))),
            }
            return _reverted(self.play([_imported("deploy.yml"), _imported("recover.yml")], variables))

    def arm(self, trials: Sequence[Trial]) -> None:
        """Hand every fault's commands to its host's agent, in one play for each kind and host."""
        faults = {armed_name(trial, number): fault for trial in trials for number, fault in enumerate(trial.faults)}
        groups: dict[tuple[str, str], list[dict[str, object]]] = {}
        for name, fault in faults.items():
            groups.setdefault((fault.kind, fault.host), []).extend(_sites(name, fault))
        plays = [
            _imported(f"faults/{kind}.yml") | {"vars": {"ibtestbed_arm": f"{{{{ ibtestbed_arms[{number}] }}}}"}}
            for number, (kind, _) in enumerate(groups)
        ]
        nodes = self._lab.topology.by_name
        arms = [{"host": host, "device": nodes[host].device, "sites": sites} for (_, host), sites in groups.items()]
        if plays:
            self.play(plays, {"ibtestbed_arms": arms})

    def recover(self) -> list[str]:
        """Undo whatever the nodes' journals still hold, and return those ports."""
        return _reverted(self.play([_imported("recover.yml")], {}))

    def play(self, plays: list[dict[str, Any]], variables: Mapping[str, object]) -> Results:
        """Run a playbook to its end, and return each task's host and result."""
        events: list[dict[str, Any]] = []
        cancelled = threading.Event()
        # ansible-runner would hand one call's variables on to the next if they shared a folder.
        with tempfile.TemporaryDirectory(prefix="ibtestbed-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / "play.yml").write_text(yaml.safe_dump(plays))
            (folder / "hosts.json").write_text(json.dumps(_as_data(self._lab.inventory())))
            (folder / "vars.json").write_text(json.dumps(_as_data(variables)))
            (folder / "ansible.cfg").touch()
            # In a thread of its own, so that an interrupt here can end the playbook in good order.
            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(
                    ansible_runner.run,
                    private_data_dir=name,
                    playbook="play.yml",
                    inventory=str(folder / "hosts.json"),
                    cmdline="--extra-vars @vars.json",
                    envvars=self._environment(folder),
                    settings={"pexpect_timeout": 0.05},
                    quiet=True,
                    suppress_env_files=True,
                    event_handler=events.append,
                    cancel_callback=cancelled.is_set,
                )
                try:
                    code = running.result().rc
                finally:
                    cancelled.set()
        output = [event["stdout"].replace("\r\n", "\n") for event in events if event.get("stdout")]
        with self._log.open("a", encoding="utf-8") as log:
            log.writelines(f"{text}\n" for text in output)
        if code:
            raise LabError(f"Ansible failed: {_first_failure(events)} See {self._log}.")
        return [(e["event_data"]["host"], e["event_data"]["res"]) for e in events if e["event"] == "runner_on_ok"]

    def _environment(self, folder: Path) -> dict[str, str]:
        return {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), paths.search_path()]),
            "LC_ALL": "C.UTF-8",
            "ANSIBLE_CONFIG": str(folder / "ansible.cfg"),
            "ANSIBLE_HOME": str(folder / "home"),
            "ANSIBLE_ROLES_PATH": str(paths.DATA / "roles"),
            "ANSIBLE_CONNECTION_PLUGINS": str(self._lab.connection_plugin.parent),
            "ANSIBLE_PIPELINING": "true",
            "ANSIBLE_NOCOLOR": "true",
            "ANSIBLE_FORKS": "3",
        }


def _imported(playbook: str) -> dict[str, Any]:
    return {"import_playbook": str(paths.DATA / "playbooks" / playbook)}


def _reverted(results: Results) -> list[str]:
    reports = {host: json.loads(result["stdout"]) for host, result in results if result["changed"] and "cmd" in result}
    if stuck := [f"on {host}, {problem}" for host, report in reports.items() for problem in report["stuck"]]:
        raise LabError(f"A fault is still injected: {'; '.join(stuck)}. `ibtestbed recover` tries again.")
    return [site for report in reports.values() for site in report["reverted"]]


def _sites(name: str, fault: PlannedFault) -> list[dict[str, object]]:
    """Each is what a fault's playbook knows as ``site``."""
    return [
        {
            "id": f"{name}_{number}",
            "fault": name,
            "parameters": fault.parameters,
            "variant": variant,
            "stage": site.stage,
            "port": str(site.port),
            "number": str(site.port.number),
            "route": ",".join(map(str, site.route)),
        }
        for variant, each in enumerate(fault.variants)
        for number, site in enumerate(each.sites)
    ]


def _first_failure(events: list[dict[str, Any]]) -> str:
    for event in events:
        if event["event"] in ("runner_on_failed", "runner_on_unreachable"):
            data = event["event_data"]
            why = data["res"].get("stderr") or data["res"].get("msg", "")
            return f"{data['task']!r} on {data['host']}: {str(why).strip()[:400]}."
    return next((event["stdout"][:400] for event in events if "ERROR" in event.get("stdout", "")), "")
