"""Several faults' settings on one thing, which has room for only one: each change applies their sum."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..folder import Folder, locked, write_json


class Layers:
    def __init__(self, folder: Folder, thing: str) -> None:
        (folder.root / "layers").mkdir(exist_ok=True, mode=0o700)
        self._file = folder.root / "layers" / hashlib.sha256(thing.encode()).hexdigest()[:16]
        self.settings: dict[str, dict[str, str]] = {}  # By fault.
        self.prior: Any = None  # What the last undo must bring back.

    @contextlib.contextmanager
    def turn(self) -> Iterator[Layers]:
        with locked(self._file.with_suffix(".lock")):
            if self._file.exists():
                self.settings, self.prior = json.loads(self._file.read_bytes())
            yield self

    def change(self, verb: str, name: str, words: Sequence[str]) -> None:
        """It is on disk before anything is applied, so that an undo can always follow."""
        if verb == "add":
            self.settings[name] = dict(word.split("=", 1) for word in words)
        else:
            self.settings.pop(name, None)
        self.save()

    def save(self) -> None:
        write_json(self._file, [self.settings, self.prior], durable=True).close()

    def values(self, key: str) -> list[str]:
        return [each[key] for each in self.settings.values() if key in each]

    def verdict(self, name: str) -> str:
        return "in place" if name in self.settings else "absent"


def split_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """What comes before ``--``, and the command after it."""
    at = words.index("--") if "--" in words else len(words)
    return list(words[:at]), list(words[at + 1 :])
