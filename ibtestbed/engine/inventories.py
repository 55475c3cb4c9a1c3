"""Has Ansible read a user's inventory, so that its every feature means here what it means there."""

import codecs
import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ibtestbed.engine.ansible import Ansible, PlaybookError, imported
from ibtestbed.errors import InputError
from ibtestbed.labs.cluster import in_force
from ibtestbed.labs.cluster.assembly import Cluster
from ibtestbed.labs.cluster.members import GROUPS, in_group, read_member
from ibtestbed.labs.cluster.settings import VARIABLES
from ibtestbed.labs.cluster.slurm import Allocation
from ibtestbed.labs.cluster.written import File, Written, files_of, settings_in
from ibtestbed.labs.inventory import Inventory

_JOB = "ibtestbed_slurm_job"


def read_cluster(inventory: Inventory, limit: str | None, job: Allocation | None, as_root: bool) -> Cluster:
    """In a Slurm job, the compute hosts are the job's nodes, whether the inventory lists them or not."""
    for name in inventory.files:
        if not Path(name).exists():
            raise InputError(f"Cannot read the inventory {name}: there is no such file.")
    written, vaults = _read_files(inventory.files)
    in_force.require_once(written)
    if job:
        inventory = replace(inventory, groups={group: {name: {} for name in job.nodes} for group in ("compute", _JOB)})
    options = [*([f"--limit={limit}"] if limit else []), *(["--become"] if as_root else [])]
    with tempfile.NamedTemporaryFile(prefix="ibtestbed-") as file:
        wanted = {"hosts": [_JOB, "monitoring"] if job else GROUPS, "file": file.name, "settings": VARIABLES}
        wanted["vaults"] = list(vaults)
        try:
            Ansible(inventory, None, sees_secrets=True).play(
                [imported("describe.yml")], {"ibtestbed_describe": wanted}, options
            )
        except PlaybookError as error:
            hint = _hint(error.causes, inventory.files)
            raise InputError(f"Ansible cannot read the inventory:\n{error.causes}{hint}") from None
        described = [json.loads(line) for line in file]
    whole: dict[str, Any] = next((each["inventory"] for each in described if "inventory" in each), {})
    written += [each for path, text in whole.get("vaults", {}).items() for each in settings_in(vaults[path], text)]
    members = [read_member(each) for each in described]
    if job:
        # The monitoring host may be a compute host too, and outside the job.
        members = [
            replace(
                m, groups={**m.groups, "compute": job.nodes.index(m.name)} if m.name in job.nodes else {"monitoring": 0}
            )
            for m in members
        ]
    if not limit and not in_group(members, "compute"):
        raise InputError("The inventory has no host in the group `compute`. `ibtestbed init` writes one that does.")
    if not members:
        raise InputError(f"--limit {limit} leaves no host of the groups {', '.join(GROUPS)}.")
    members.sort(key=lambda member: [member.groups.get(group, math.inf) for group in GROUPS])
    groups = {group: set(hosts) for group, hosts in whole["groups"].items()}
    in_force.require_once(written)
    in_force.require_read(written, groups, {each["name"]: each["variables"] for each in described})
    also_denied = in_force.denied_by_absent_hosts(written, groups, members, job is not None)
    secrets = {secret for member in members for secret in member.secrets}
    return Cluster(replace(inventory, secrets=tuple(secrets)), members, job, also_denied)


def _read_files(sources: Sequence[str]) -> tuple[list[Written], dict[str, File]]:
    """The settings in the plain files, and the files that only Ansible can decrypt, by their full paths."""
    written, vaults = [], {}
    for file in (file for source in sources for file in files_of(source) if file.path.is_file()):
        try:
            text = file.path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue  # If a host needs it, Ansible says that it cannot be read.
        if text.startswith("$ANSIBLE_VAULT"):
            vaults[str(file.path.absolute())] = file
        else:
            written += settings_in(file, text)
    return written, vaults


def _hint(causes: str, files: Sequence[str]) -> str:
    if "vault" in causes.lower():
        return "\nGive the vault's password with --ask-vault-pass or --vault-password-file."
    for file in filter(Path.is_file, map(Path, files)):
        if file.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return f"\n{file} starts with a byte-order mark, which Ansible may not take. Save it as plain UTF-8."
    return ""
