"""Tells what lies on a network file system, which may be mounted over the very cable that a fault cuts.

The survey runs this text on hosts that have no agent yet, so it imports nothing of the agent's.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

_NETWORKED = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|fhgfs|wekafs|panfs|ceph|cifs|smb3|afs|pvfs2|gfs2|ocfs2|cvfs|dvs|autofs|fuse(\..*)?"
)
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.squashfuse", "fuse.squashfuse_ll")  # A container's own files.
_MOST_LINKS = 40  # As the kernel has it.


def _kinds() -> dict[Path, str]:
    """The type of the file system at each mount point. Of several at one point, the last is the one in use."""
    kinds = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind = line.split(b" ")[:3]
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        kinds[Path(os.fsdecode(point))] = kind.decode()
    return kinds


def network_mount(path: str) -> str:
    """The network mount that is crossed on the way to a path, as ``/home (nfs4)``. Empty if there is none.

    Links are followed one at a time, so that such a mount is never touched: it might not answer.
    """
    kinds, links = _kinds(), 0
    here, ahead = Path("/"), list(Path(path).absolute().parts)
    while ahead and links < _MOST_LINKS:
        name = ahead.pop(0)
        here = here.parent if name == ".." else here / name
        kind = kinds.get(here, "")
        if _NETWORKED.fullmatch(kind) and kind not in _LOCAL_FUSE:
            return f"{here} ({kind})"
        if os.path.islink(here):  # noqa: PTH114  Unlike Path's, it bears a folder that is closed to us.
            here, ahead, links = here.parent, [*here.readlink().parts, *ahead], links + 1
    return ""


def mount_under_python() -> str:
    """The network mount that holds this Python, or its library. Empty if there is none."""
    return network_mount(sys.executable) or network_mount(os.__file__)
