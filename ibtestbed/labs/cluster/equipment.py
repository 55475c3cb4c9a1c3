"""What each surveyed host has that a fault could use."""

import re
from collections.abc import Collection

from ibtestbed.fabric.scope import DEFAULT_PKEY, Equipment, Manager, Outlet
from ibtestbed.fabric.topology import Port, Topology
from ibtestbed.labs.cluster.survey import Survey

_CAPABILITIES = (
    "ibportstate",
    "retrain",
    "netem",
    "perftest",
    "service",
    "partitions",
    "signal",
    "flips",
    "drain",
    "playbook",
)
_OPENSM, _FAILOVER = "/etc/ibtestbed/opensm", "/var/lib/ibtestbed-failover/failover.py"  # Where the roles put them.
_GUEST_LINK_BPS = 50e6  # As the twin's.


def capabilities(is_vm: bool) -> tuple[str, ...]:
    return *_CAPABILITIES, *(["soft_roce", "tap"] if is_vm else ["pter", "pter_packets", "pci", "power"])


def outlets(topology: Topology, survey: Survey) -> dict[Port, Outlet]:
    is_vm = survey.member.settings.lab == "vm"
    lifelines = survey.interfaces_under([*survey.ssh_addresses, survey.ssh_client])
    functions = {
        device: address
        for device, address, *interfaces in map(str.split, survey.sections["pci"].splitlines())
        if lifelines.isdisjoint(interfaces)
    }
    found = {}
    for port, local in zip(topology.rails(survey.name), survey.ports, strict=True):
        addressed = (each for each in survey.interfaces if each.port_guid == local.guid and each.addresses)
        interface = survey.job_interface if local == survey.job_port else next(addressed, None)
        found[port] = Outlet(
            host=survey.name,
            rate_bps=_GUEST_LINK_BPS if is_vm else local.rate_gbps * 1e9,
            interface=interface.name if interface else "",
            address=next(iter(interface.addresses), "") if interface else "",
            pkey=interface.pkey if interface else DEFAULT_PKEY,
            verbs=("rxe0", 1, 1) if is_vm else (local.device, local.number, 0),
            pci=functions.get(local.device, ""),
        )
    return found


def equipment(topology: Topology, survey: Survey, masters: Collection[Port]) -> Equipment:
    ports = {local.guid: port for port, local in zip(topology.rails(survey.name), survey.ports, strict=True)}
    # Debian's own unit also runs OpenSM in the foreground, where a signal can reach it.
    managers = [
        Manager(
            unit,
            ours and f"{_OPENSM}/{guid}/partitions.conf",
            port,
            port in masters,
            ours and f"{_OPENSM}/{guid}/hop-weights.conf",
        )
        for unit, ours, guid in re.findall(r"((ibtestbed-)?opensm@(0x[0-9a-f]+)\.service)", survey.sections["units"])
        if (port := ports.get(int(guid, 16))) and survey.name in topology.subnet_managers
    ]
    nccl = re.search(r"NCCL (\d+)\.(\d+)\.(\d+)", survey.sections["job_python"])
    fails_over = "ibtestbed-failover.service" in survey.sections["units"]
    return Equipment(
        is_root=survey.is_root,
        has_gpu=survey.sections["gpus"].startswith("GPU ")
        and "CUDA" in survey.sections["job_python"].partition("\n")[2],
        programs=survey.sections["programs"].split(),
        address=survey.address,
        manager=next(iter(managers), None),
        power=survey.member.settings.power_command if survey.member.login.is_ssh else (),
        failover=(survey.sections["python"], "-IS", _FAILOVER) if fails_over else (),
        has_lustre=bool(survey.sections.get("lustre")),
        has_pyverbs="pyverbs" in survey.sections["job_python"].partition("\n")[2],
        nccl=tuple(map(int, nccl.groups())) if nccl else (),
    )
