"""A disk that can be filled: a small tmpfs, in a mount namespace of its own."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest


class SmallDisk:
    def __init__(self, folder):
        folder.mkdir()
        script = 'mount -t tmpfs -o size=32m small "$0" && echo mounted && exec cat'
        self._holder = subprocess.Popen(["unshare", "-rm", "sh", "-c", script, folder], stdin=-1, stdout=-1)
        assert self._holder.stdout.readline() == b"mounted\n"
        # A command that begins with `enter` has the disk at the folder. Any other has it at `path`.
        target = f"--target={self._holder.pid}"
        self.enter = ["nsenter", target, "--user", "--mount", "--preserve-credentials", f"--wdns={folder.parent}"]
        self.path = Path(f"/proc/{self._holder.pid}/root{folder}")

    @contextmanager
    def full(self):
        with (self.path / "filler").open("wb", buffering=0) as filler:
            filler.write(bytes(33 << 20))
            with pytest.raises(OSError, match="No space left"):
                filler.write(bytes(1 << 20))
        try:
            yield
        finally:
            (self.path / "filler").unlink()

    def close(self):
        self._holder.communicate()
