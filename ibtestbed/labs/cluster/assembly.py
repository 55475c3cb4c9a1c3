"""Makes a lab of the hosts that were surveyed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ibtestbed.errors import refuse
from ibtestbed.labs.cluster.discovery import discover
from ibtestbed.labs.cluster.limits import find_scope
from ibtestbed.labs.cluster.members import Member
from ibtestbed.labs.cluster.slurm import Allocation
from ibtestbed.labs.cluster.survey import Survey, survey_all
from ibtestbed.labs.inventory import Inventory
from ibtestbed.labs.lab import Host, Lab, node_variables

_IN_GUESTS = (
    "This ran in the vm lab. SSH, systemd, OpenSM and the InfiniBand tools are real, the adapters and the switch are "
    "simulated, and the data crosses virtual Ethernet. Its queue pairs are Soft-RoCE's, which is not InfiniBand. "
    "Its times say nothing about hardware."
)


@dataclass(frozen=True)
class Cluster:
    """An inventory that has been read. No host has been contacted."""

    inventory: Inventory
    members: Sequence[Member]
    job: Allocation | None
    also_denied: Collection[str] = ()  # By hosts that --limit or the Slurm job leaves out.

    @property
    def on_fabric(self) -> list[Member]:
        return [member for member in self.members if member.is_on_fabric]

    def inventory_of(self, surveys: Sequence[Survey]) -> Inventory:
        hosts: dict[str, dict[str, object]] = {survey.name: {} for survey in surveys}
        for survey in surveys:
            hosts[survey.name] |= node_variables(survey.python, survey.folder) if survey.python else {}
            hosts[survey.name] |= {"ansible_become": True} if survey.shell is survey.member.root else {}
        return self.inventory.acting_on(hosts)

    def lab(self, excuse: Callable[[str], None] | None = None) -> Lab:
        """Given ``excuse``, it is told of each host that cannot be used, and the lab is made of the others."""
        surveys, failures = survey_all(self.on_fabric)
        failures |= {survey.name: why for survey in surveys if (why := survey.portless or _pythonless(survey))}
        surveys = [survey for survey in surveys if survey.name not in failures]
        if not (excuse and surveys):
            refuse(failures)
        else:
            for name, why in failures.items():
                excuse(f"{name} is left out: {why}.")
        fabric = discover(surveys)
        settings = surveys[0].member.settings
        return Lab(
            name=settings.lab,
            topology=fabric.topology,
            hosts={survey.name: _host(survey) for survey in surveys},
            scope=find_scope(fabric.topology, surveys, fabric.masters, self.job is not None, self.also_denied),
            inventory=self.inventory_of(surveys),
            caveats=(_IN_GUESTS,) if settings.lab == "vm" else tuple(_caveats(surveys)),
            versions=_versions(surveys),
            lease_s=max(survey.member.settings.lease for survey in surveys),
            link_up_s=90.0,  # A fast link can take half a minute to train.
            slowness=8.0 if settings.lab == "vm" else 1.0,  # At full pace, the readings would take a guest's only core.
            is_shared=settings.lab == "cluster",
            masters=fabric.masters,
            ends_at=self.job.ends_at if self.job else None,
        )


def _pythonless(survey: Survey) -> str:
    return "" if survey.python else "it has no Python 3.9 or later; `ibtestbed provision` installs one"


def _host(survey: Survey) -> Host:
    is_by_tools = survey.member.settings.collector == "perfquery"
    return Host(
        name=survey.name,
        shell=survey.shell,
        address=survey.address,
        management_interface=next((each.name for each in survey.interfaces if survey.address in each.addresses), ""),
        port=survey.free_port,
        interface=survey.job_interface.name if survey.job_interface else "",
        python=survey.sections["python"],
        job_python=survey.sections["job_python"].partition("\n")[0],
        job_user=None if survey.shell is survey.member.login else survey.sections["user"],
        folder=survey.folder,
        fork_server=f"{survey.folder}/fork-server",
        sudo=survey.sudo,
        tool_options=("-z", f"{survey.folder}/diags.conf") if survey.member.settings.m_key else (),
        before_mads=() if survey.sections["mads"] and not survey.sudo and not is_by_tools else None,
        m_key=survey.member.settings.m_key,
        guard=survey.guard,
        unready=_why_unready(survey),
        holder=survey.holder,
    )


def _why_unready(survey: Survey) -> str:
    if survey.job_port.state != "Active":
        return f"its port {survey.job_port} is {survey.job_port.state}; `ibtestbed verify` says more"
    if not (survey.job_interface and survey.job_interface.addresses):
        name = survey.member.settings.interface or "IPoIB"
        return f"{name} has no address; set ibtestbed_ipoib_interfaces, and provision"
    if not survey.sections["job_python"]:
        return "no Python with torch and scikit-learn was found; provision, or set ibtestbed_python_folder to a venv"
    return ""


def _caveats(surveys: Sequence[Survey]) -> list[str]:
    caveats = []
    if any(survey.is_simulated for survey in surveys):
        caveats.append("The hosts' adapters are simulated by ibsim.")
    if others := [s.name for s in surveys if s.job_interface and s.job_interface.port_guid is None]:
        caveats.append(f"The interface that the job used is not IPoIB on {', '.join(others)}.")
    if all(survey.powerless for survey in surveys):
        caveats.append(
            "No host could run the InfiniBand management tools, so the fabric and its counters were not read."
        )
    return caveats


def _versions(surveys: Sequence[Survey]) -> dict[str, str]:
    systems = {survey.sections["system"] for survey in surveys}
    torches = {survey.sections["job_python"].partition("\n")[2].partition(",")[0] for survey in surveys} - {""}
    return {"torch": "; ".join(sorted(torches)), "nodes": "; ".join(sorted(systems))}
