"""What ``verify`` asks of each host by itself, through testinfra."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from testinfra.backend.base import BaseBackend
from testinfra.host import Host

from ibtestbed.labs.cluster.survey import Survey
from ibtestbed.labs.shell import Shell


@dataclass(frozen=True)
class Finding:
    host: str
    check: str
    verdict: Literal["ok", "FAILED", "skipped"]
    detail: str
    advice: str = ""


def judge(survey: Survey, check: str, holds: object, detail: str, advice: str) -> Finding:
    return Finding(survey.name, check, "ok" if holds else "FAILED", detail, "" if holds else advice)


def repair(role: str) -> str:
    return f"`ibtestbed provision --role {role}`"


class _Backend(BaseBackend):  # type: ignore[misc]
    """testinfra's own Ansible backend reads neither the vault nor templated variables."""

    NAME = "ibtestbed"

    def __init__(self, name: str, shell: Shell) -> None:
        super().__init__(name)
        self._shell = shell

    def run(self, command: str, *arguments: str, **_: object) -> Any:
        command = self.get_command(command, *arguments)
        answer = self._shell.run(["sh", "-c", command])
        return self.result(answer.code, command.encode(), answer.text, answer.errors)


def connect(survey: Survey) -> Any:
    """As the user who logs in, since that is who runs the jobs."""
    backend = _Backend(survey.name, survey.member.login)
    backend.set_host(host := Host(backend))
    return host


def check_host(survey: Survey, fastest_gbps: float) -> list[Finding]:
    host, member = connect(survey), survey.member
    findings = (
        [_stack(survey, host), *_port(survey, fastest_gbps), _memlock(survey, host)] if member.is_on_fabric else []
    )
    if "compute" in member.groups:
        python, _, torch = survey.sections["job_python"].partition("\n")
        detail = f"torch {torch} in {python}" if python else "none has torch and scikit-learn"
        advice = f"Run {repair('python')}, or set ibtestbed_python_folder to a venv that has them."
        findings.append(judge(survey, "python", python, detail, advice))
    if "monitoring" in member.groups:
        findings += _servers(survey, host)
    return findings


def _stack(survey: Survey, host: Any) -> Finding:
    lacking = survey.sections["missing"].split() + ([] if host.exists("ibv_rc_pingpong") else ["ibv_rc_pingpong"])
    modules = [name for name in ("ib_umad", "ib_uverbs") if not host.file(f"/sys/module/{name}").exists]
    vendor = host.run("ofed_info -s").stdout.strip(": \n")
    wanted = survey.member.settings.rdma_stack
    problems = [
        f"{what}: {', '.join(names)}" for what, names in [("missing", lacking), ("not loaded", modules)] if names
    ]
    if wanted and (wanted == "rdma-core") == bool(vendor):
        problems.append(f"{vendor or 'rdma-core'} is installed, not {wanted}")
    return judge(survey, "stack", not problems, "; ".join(problems) or vendor or "rdma-core", f"Run {repair('rdma')}.")


def _port(survey: Survey, fastest_gbps: float) -> Iterator[Finding]:
    if survey.portless:
        advice = f"Run {repair('rdma')}. `mlxconfig` changes a port from Ethernet mode."
        yield judge(survey, "port state", False, survey.portless, advice)
        return
    port = survey.job_port
    if port.physical_state == "Disabled":
        advice = f"Run `ibtestbed recover`, or `ibportstate -C {port.device} -P {port.number} -D 0 {port.number} on`."
    elif port.physical_state == "LinkUp":
        advice = f"The link is up, but no subnet manager has configured it. Run {repair('opensm')}."
    else:
        advice = "Check the cable, and that the port at its other end is enabled."
    yield judge(survey, "port state", port.state == "Active", f"{port} is {port.state}/{port.physical_state}", advice)
    if port.physical_state == "LinkUp":
        wanted = survey.member.settings.rate_gbps or fastest_gbps
        holds = port.rate_gbps >= wanted
        detail = f"{port.rate_gbps:g} Gb/s" + ("" if holds else f", not {wanted:g}")
        advice = "Reseat or replace the cable. If the hosts differ by design, set ibtestbed_rate_gbps for this one."
        yield judge(survey, "port rate", holds, detail, advice)


def _memlock(survey: Survey, host: Any) -> Finding:
    limit = host.run("ulimit -l").stdout.strip()
    advice = f"Run {repair('rdma')}, and see that no later file in /etc/security/limits.d lowers the limit."
    return judge(survey, "memlock", limit == "unlimited", f"{limit} KiB" if limit.isdigit() else limit, advice)


def _servers(survey: Survey, host: Any) -> Iterator[Finding]:
    settings = survey.member.settings
    servers = [("influxdb", "influxdb", settings.influxdb_port), ("grafana", "grafana-server", settings.grafana_port)]
    for role, unit, port in servers:
        if role not in settings.skip_roles:
            listens = bool(host.run("ss -Hltn sport = %s", f":{port}").stdout.strip())
            detail = f"listening on port {port}" if listens else f"nothing listens on port {port}"
            yield judge(survey, role, listens, detail, f"See `journalctl -u {unit}`, and run {repair(role)}.")
