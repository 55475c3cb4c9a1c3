"""Checks a provisioned cluster."""

from collections.abc import Sequence

from ibtestbed.labs.cluster import crosschecks
from ibtestbed.labs.cluster.checks import Finding, check_host
from ibtestbed.labs.cluster.survey import Survey, side_by_side


def verify(surveys: Sequence[Survey]) -> list[Finding]:
    """In the order of the hosts."""
    attached = [survey for survey in surveys if survey.member.is_on_fabric and survey.ports]
    linked = [survey.job_port for survey in attached if survey.job_port.physical_state == "LinkUp"]
    fastest_gbps = max((port.rate_gbps for port in linked), default=0.0)
    findings = [each for own in side_by_side(lambda s: check_host(s, fastest_gbps), surveys) for each in own]
    if attached:
        findings += [*crosschecks.check_master(attached), *crosschecks.check_paths(attached)]
    findings += crosschecks.check_clocks(surveys)
    names = [survey.name for survey in surveys]
    return sorted(findings, key=lambda finding: names.index(finding.host))
