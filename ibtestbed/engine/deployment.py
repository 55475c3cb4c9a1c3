"""Puts this package's code on the nodes, and undoes what a run has left.

Run as a program, it packs the package for the monitor's role, and prints the archive's path.
"""

import base64
import io
import json
import py_compile
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import ibtestbed
from ibtestbed import agent, paths
from ibtestbed.agent.folder import write_whole
from ibtestbed.errors import LabError
from ibtestbed.nodes.ansible import Ansible, Results, imported


def deploy(ansible: Ansible, hosts: Sequence[str]) -> list[str]:
    """Deploy the agent and the workloads. Returns the ports on which an earlier run had left a fault, now undone."""
    archives = {"agent.pyz": agent_archive(), "workloads.pyz": workloads_archive()}
    contents = {name: base64.b64encode(archive).decode() for name, archive in archives.items()}
    variables = {
        "ibtestbed_deploy_hosts": hosts,
        "ibtestbed_agent_archives": json.dumps(contents),
        "ibtestbed_agent_sessions": "over",
    }
    return _reverted(ansible.play([imported("deploy.yml"), imported("recover.yml")], variables))


def recover(ansible: Ansible, live_too: bool) -> list[str]:
    """Undo what the nodes' journals still hold, and return those ports. ``live_too`` ends a running campaign."""
    variables = {"ibtestbed_agent_sessions": "all" if live_too else "over"}
    return _reverted(ansible.play([imported("recover.yml")], variables))


def _reverted(results: Results) -> list[str]:
    reports = {
        host: json.loads(result["stdout"]) for host, result in results if result.get("changed") and "cmd" in result
    }
    if stuck := [f"On {host}, {problem}" for host, report in reports.items() for problem in report["stuck"]]:
        raise LabError("\n".join(["A fault is still injected. `ibtestbed recover` tries again.", *stuck]))
    return [site for report in reports.values() for site in report["reverted"]]


def workloads_archive() -> bytes:
    workloads = paths.DATA / "workloads"
    return _program_archive(workloads, workloads, "forkserver")


def agent_archive() -> bytes:
    sources = Path(agent.__file__).parent
    return _program_archive(sources, sources.parent, "agent.main")


def _program_archive(sources: Path, root: Path, main: str) -> bytes:
    """Python keeps no bytecode for an archive, so ours goes with it. Another release falls back on the source."""
    files = {"__main__.py": f"from {main} import main\nmain()\n".encode()}
    files |= {data.name: data.read_bytes() for data in sources.glob("*.gz")}
    with tempfile.TemporaryDirectory(prefix="ibtestbed-") as folder:
        for source in sources.rglob("*.py"):
            name, compiled = source.relative_to(root).as_posix(), Path(folder, "compiled")
            mode = py_compile.PycInvalidationMode.UNCHECKED_HASH
            py_compile.compile(str(source), str(compiled), name, doraise=True, invalidation_mode=mode)
            files |= {name: source.read_bytes(), f"{name}c": compiled.read_bytes()}
    return _zipped(files)


def _zipped(files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes, so that Ansible sees no change."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        for name in sorted(files):
            packed.writestr(zipfile.ZipInfo(name), files[name])
    return archive.getvalue()


def main() -> None:
    package, archive = Path(ibtestbed.__file__).parent, paths.cache() / "ibtestbed.zip"
    sources = [source for source in package.rglob("*.py") if not source.is_relative_to(package / "_data")]
    archive.parent.mkdir(parents=True, exist_ok=True)
    write_whole(archive, _zipped({each.relative_to(package.parent).as_posix(): each.read_bytes() for each in sources}))
    print(archive)


if __name__ == "__main__":
    main()
