"""The Slurm job that this command runs in."""

import os
from dataclasses import dataclass

import hostlist

from ibtestbed.errors import InputError


@dataclass(frozen=True)
class Allocation:
    nodes: tuple[str, ...]
    ends_at: float | None  # Slurm gives it from 23.02.


def allocation() -> Allocation | None:
    if not (listing := os.environ.get("SLURM_JOB_NODELIST", "").strip()):
        return None
    try:
        nodes = tuple(hostlist.expand_hostlist(listing))
    except hostlist.BadHostlist as error:
        raise InputError(f"SLURM_JOB_NODELIST is {listing[:100]!r}, which is not a list of nodes: {error}.") from None
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    return Allocation(nodes, float(end) if end.isdigit() else None)
