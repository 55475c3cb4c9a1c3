"""Sees that each setting which is written in an inventory is one that Ansible gave to a host."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from ibtestbed.errors import InputError
from ibtestbed.labs.cluster.members import GROUPS, Member
from ibtestbed.labs.cluster.settings import PREFIX, entries_of
from ibtestbed.labs.cluster.written import Written

Groups = Mapping[str, Collection[str]]  # The hosts of each, in the whole inventory.
_DENY = f"{PREFIX}deny"


def require_once(settings: Sequence[Written]) -> None:
    """One inventory may replace a setting of another, as a host may its group's."""
    first: dict[object, Written] = {}
    for each in settings:
        if not each.is_merged:
            other = first.setdefault((each.file.source, each.kind, each.owner, each.name), each)
            if other.value != each.value:
                raise InputError(
                    f"{each.place}: {each.name} of {each.owner} is given twice, and Ansible would keep only one. "
                    f"The other is in {other.place}. Make one of the two."
                )


def require_read(settings: Sequence[Written], groups: Groups, variables: Mapping[str, Collection[str]]) -> None:
    """``variables`` has the names of those that Ansible gave to each host in use."""
    for each in settings:
        hosts = _hosts_of(each, groups)
        if lacking := [host for host in hosts if host in variables and each.name not in variables[host]]:
            raise InputError(
                f"{each.place}: Ansible did not give {each.name} to {lacking[0]}. Check the names of the file and its "
                "folder: of a folder `all`, `all.yml` and `all.yaml`, Ansible reads only the first."
            )
        # Inventories in one folder share its group_vars, so a file there may be for another of them.
        meant = difflib.get_close_matches(each.owner, {*groups, *GROUPS} - {each.owner}, n=1, cutoff=0.6)
        if each.kind == "group" and not hosts and each.owner not in GROUPS and (meant or not each.file.owner):
            hint = f" Did you mean {meant[0]!r}?" if meant else ""
            raise InputError(f"{each.place}: {each.name} is set for the group {each.owner!r}, which has no host.{hint}")


def denied_by_absent_hosts(
    settings: Sequence[Written], groups: Groups, members: Sequence[Member], is_in_slurm_job: bool
) -> set[str]:
    """What only hosts that this command leaves out deny. Raises InputError for an entry that no host denies."""
    present = {member.name for member in members if member.is_on_fabric}
    in_force = {entry for member in members if member.is_on_fabric for entry in member.settings.deny}
    candidates = {host for group in (["all"] if is_in_slurm_job else GROUPS[:2]) for host in groups.get(group, ())}
    denied = set()
    for each in settings:
        if each.name != _DENY or each.value is None:
            continue
        hosts = _hosts_of(each, groups) & candidates
        if not hosts:
            raise InputError(
                f"{each.place}: {_DENY} is set for {each.owner!r}, and so for no host of the groups "
                f"{' and '.join(GROUPS[:2])}. Set it for `all`."
            )
        is_template = bool(re.search(r"\{[{%]", str(each.value)))
        lost = set() if is_template else set(entries_of(each.value)) - in_force
        if lost and hosts <= present:
            raise InputError(
                f"{each.place}: {min(lost)} would not be denied, since another {_DENY} replaces this one on every "
                "host. Ansible does not add lists together; write one list."
            )
        denied |= lost
    return denied


def _hosts_of(setting: Written, groups: Groups) -> set[str]:
    if setting.kind == "group":
        return set(groups.get(setting.owner, ()))
    if setting.owner in groups["all"]:
        return {setting.owner}
    name = re.sub(r":\d+$", "", setting.owner)  # Without its SSH port.
    return {host for host in groups["all"] if _is_in_range(host, name)}


def _is_in_range(host: str, pattern: str) -> bool:
    """Whether a pattern such as ``gpu-[017:020]`` takes the host in."""
    ranges = re.findall(r"\[(\w*):(\w+)(?::(\d+))?\]", pattern)
    match = re.fullmatch(r"(\d+|[a-zA-Z])".join(map(re.escape, re.split(r"\[[\w:]+\]", pattern))), host)

    def place(word: str) -> int:
        return int(word) if word.isdigit() else ord(word[0])

    return match is not None and all(
        place(word) in range(place(first or "0"), place(last) + 1, int(step or 1))
        for word, (first, last, step) in zip(match.groups(), ranges, strict=False)
    )
