"""Packs this package's code for the monitor's role, and prints the path. The same code gives the same bytes."""

import os
import zipfile
from pathlib import Path

import ibtestbed
from ibtestbed import paths


def main() -> None:
    package, archive = Path(ibtestbed.__file__).parent, paths.cache() / "ibtestbed.zip"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(draft := archive.with_suffix(f".{os.getpid()}"), "w") as packed:
        for source in sorted(package.rglob("*.py")):
            if not source.is_relative_to(package / "_data"):
                packed.writestr(zipfile.ZipInfo(source.relative_to(package.parent).as_posix()), source.read_bytes())
    print(draft.replace(archive))


if __name__ == "__main__":
    main()
