"""What ``verify`` asks of the hosts together: one master, one time, and paths between them."""

import random
import re
import shlex
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ibtestbed.errors import LabError
from ibtestbed.fabric.status import parse_sminfo
from ibtestbed.labs.cluster.checks import Finding, connect, judge, repair
from ibtestbed.labs.cluster.survey import Survey, side_by_side
from ibtestbed.labs.shell import hang_up

_CLOCK_TOLERANCE_S = 0.25
_SOFT_ROCE = "--ib-dev=rxe0 --gid-idx=1"  # The vm lab's simulated adapter carries no data.


def check_master(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Asks the manager that each host's port names, and each of the inventory's own."""
    able = [survey for survey in surveys if not survey.powerless and survey.job_port.physical_state == "LinkUp"]
    if not able:
        why = next((survey.powerless for survey in surveys if survey.powerless), "no port has a link")
        yield Finding(surveys[0].name, "one master", "skipped", why)
        return
    asker = able[0]
    own = {survey.job_port.lid: survey for survey in surveys if "subnet_managers" in survey.member.groups}
    lids = sorted({*own, *(survey.job_port.sm_lid for survey in surveys)} - {0, 0xFFFF})
    answers = {lid: parse_sminfo(asker.run_tool("sminfo", asker.job_port, str(lid)).text) for lid in lids}
    masters = {
        own[lid].name if lid in own else f"{answer.guid:#018x}"
        for lid, answer in answers.items()
        if answer and answer.state == "MASTER"
    }
    advice = (
        "Masters that cannot agree have different SM keys, or are on separate subnets. Stop all but one."
        if masters
        else f"Run {repair('opensm')}, with a host in the group subnet_managers."
    )
    detail = f"the master is {' and '.join(sorted(masters))}" if masters else "no subnet manager answers"
    yield judge(next(iter(own.values()), asker), "one master", len(masters) == 1, detail, advice)
    # Under someone else's master, ours are meant to be off.
    for lid, survey in own.items():
        if masters and masters <= {each.name for each in own.values()} - {survey.name}:
            state = answer.state if (answer := answers.get(lid)) else "not answering"
            yield judge(survey, "standby", state == "STANDBY", state.lower(), f"Run {repair('opensm')}.")


def check_clocks(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """Against the middle one of all the clocks, the controller's included."""
    readings = side_by_side(_clock_offset, surveys)
    middle = statistics.median_low([0.0, *(offset for offset, _ in readings)])
    for survey, (offset, uncertainty) in zip(surveys, readings, strict=True):
        holds = abs(offset - middle) <= _CLOCK_TOLERANCE_S + uncertainty
        advice = f"Run {repair('clock')}. With no way to the internet, set ibtestbed_clock_servers."
        yield judge(survey, "clock", holds, f"{offset - middle:+.3f} s from the others", advice)


def _clock_offset(survey: Survey) -> tuple[float, float]:
    """From the controller's, and how far that may be wrong, by the quickest of a few round trips."""
    trips = []
    with survey.member.login.open(["sh", "-c", "while read -r _; do date +@%s.%N; done"], subprocess.DEVNULL) as line:
        assert line.stdin
        assert line.stdout
        for _ in range(6):
            sent = time.time()
            line.stdin.write(b"\n")
            line.stdin.flush()
            if not (answer := next((each for each in line.stdout if each.startswith(b"@")), None)):
                raise LabError(f"{survey.name}: the connection broke.")
            back = time.time()
            trips.append((float(answer[1:]) - (sent + back) / 2, (back - sent) / 2))
        hang_up(line)
    return min(trips, key=lambda trip: trip[1])


def check_paths(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """From each host to the next one round."""
    for findings in side_by_side(lambda survey: [_verbs(survey, surveys), _ipoib(survey, surveys)], surveys):
        yield from findings


def _next(survey: Survey, fit: Sequence[Survey]) -> Survey | None:
    return fit[(fit.index(survey) + 1) % len(fit)] if survey in fit and len(fit) > 1 else None


def _verbs(client: Survey, surveys: Sequence[Survey]) -> Finding:
    if not (server := _next(client, [survey for survey in surveys if survey.job_port.state == "Active"])):
        return Finding(client.name, "verbs ping", "skipped", "it takes two Active ports")

    def pingpong(survey: Survey) -> str:
        own = f"--ib-dev={shlex.quote(survey.job_port.device)} --ib-port={survey.job_port.number}"
        device = _SOFT_ROCE if survey.member.settings.lab == "vm" else own
        return f"timeout 25 ibv_rc_pingpong --iters=20 --port={port} {device}"

    port = random.randrange(18600, 28600)
    # There is no telling from outside when the server listens, so the client tries until it does.
    retry = f"for try in $(seq 30); do said=$({pingpong(client)} {shlex.quote(server.address)} 2>&1); "
    retry += 'case $said in *"t connect to"*) sleep 0.5 ;; *) break ;; esac; done; echo "$said"'
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(connect(server).run, pingpong(server))
        said = connect(client).run(retry).stdout
    done = re.search(r"([\d.]+) usec/iter", said)
    complaint = (serving.result().stderr.strip() or said.strip() or "no answer").splitlines()[-1]
    detail = f"to {server.name}: " + (f"{done[1]} us a round trip" if done else complaint)
    advice = f"Check memlock, that both ports are full members of a partition, and that TCP reaches {server.address}."
    return judge(client, "verbs ping", done, detail, advice)


def _ipoib(survey: Survey, surveys: Sequence[Survey]) -> Finding:
    fit = [each for each in surveys if each.job_interface and each.job_interface.addresses]
    if survey not in fit:
        if "compute" not in survey.member.groups:
            return Finding(survey.name, "IPoIB", "skipped", "it has no address, and runs no job")
        detail = f"{survey.member.settings.interface or 'IPoIB'} has no address"
        return judge(survey, "IPoIB", False, detail, f"Set ibtestbed_ipoib_interfaces, and run {repair('ipoib')}.")
    if not (peer := _next(survey, [each for each in fit if each.job_port.physical_state == "LinkUp"])):
        return Finding(survey.name, "IPoIB", "skipped", "it takes two hosts with a link and an address")
    assert survey.job_interface
    assert peer.job_interface
    address = peer.job_interface.addresses[0]
    ping = connect(survey).run("ping -c 1 -w 5 -I %s %s", survey.job_interface.name, address)
    detail = f"{peer.name} at {address} {'answers' if ping.succeeded else 'does not answer'} {ping.stderr}".strip()
    advice = "See that both addresses are in one subnet and one partition, and that no firewall drops the ping."
    return judge(survey, "IPoIB", ping.succeeded, detail, advice)
