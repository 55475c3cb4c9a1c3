"""Where the shipped data, the user's state and the system's programs are."""

import os
import shutil
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the data folders inside the package; a checkout has them beside it.
DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent


def home() -> Path:
    """The state folder: one lab and one private InfluxDB."""
    if chosen := os.environ.get("IBTESTBED_HOME"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ibtestbed"


def cache() -> Path:
    """What can be built again. Every state folder shares it."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ibtestbed"


def search_path() -> str:
    """PATH with the sbin folders, which hold the InfiniBand tools and which ordinary users lack."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def find_program(name: str) -> str | None:
    return shutil.which(name, path=search_path())
