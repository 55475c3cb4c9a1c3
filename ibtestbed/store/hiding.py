"""Keeps a job's secrets out of its run folder, which is meant to be shared."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from ibtestbed.campaign.secrets import Mask
from ibtestbed.store.records import Event, PortSample, RankStack, Symptom
from ibtestbed.store.trial_writer import TrialWriter

Values = Mapping[tuple[str, str], str]  # By a variable's name and its placeholder.
_SALT_BYTES = 16


def masked(event: Event, mask: Mask) -> Event:
    """Only these two kinds quote what the job printed."""
    if isinstance(event, Symptom | RankStack):
        return event.model_copy(update={"text": mask.apply_to_excerpt(event.text)})
    return event


class MaskingWriter(TrialWriter):
    """For a job that has secrets, since it may print them."""

    def __init__(self, folder: Path, mask: Mask) -> None:
        super().__init__(folder)
        self._mask = mask

    def write(self, record: Event | PortSample) -> None:
        super().write(record if isinstance(record, PortSample) else masked(record, self._mask))

    def log(self, rank: int, text: str) -> None:
        super().log(rank, self._mask.apply(text))


def write_digest(file: Path, values: Values) -> None:
    """It lets a resumed run notice that a hidden value changed. It is salted, slow to guess, and its owner's alone."""
    file.touch(mode=0o600)
    file.write_bytes(_digest(values, os.urandom(_SALT_BYTES)))


def matches_digest(file: Path, values: Values) -> bool:
    stored = file.read_bytes()
    return stored == _digest(values, stored[:_SALT_BYTES])


def _digest(values: Values, salt: bytes) -> bytes:
    text = json.dumps(sorted(values.items()))
    return salt + hashlib.scrypt(text.encode(), salt=salt, n=2**14, r=8, p=5)
