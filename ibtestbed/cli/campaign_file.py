"""Finds and reads a campaign's file, and the playbooks of the user's own faults."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unicodedata import normalize

from ibtestbed import paths
from ibtestbed.campaign.document import MAX_BYTES
from ibtestbed.campaign.load import Loaded, kept_listing, load
from ibtestbed.cli.venue import Venue
from ibtestbed.engine.workload import require_files
from ibtestbed.errors import InputError, unknown


@dataclass(frozen=True)
class CampaignFile(Loaded):
    playbooks: dict[str, Path]  # By kind.
    listing: bytes = b""

    def files(self) -> dict[str, bytes]:
        """What a run folder keeps of it, so that it can be run again from there."""
        files = {f"faults/{kind}.yml": file.read_bytes() for kind, file in self.playbooks.items()}
        return files | ({kept_listing(self.campaign.topology): self.listing} if self.listing else {})


def read_campaign(name: str, venue: Venue, only: Sequence[str] = (), repeats: int | None = None) -> CampaignFile:
    shipped = {file.stem: file for file in sorted((paths.DATA / "campaigns").glob("*.yml"))}
    file = shipped[name] if name in shipped and not Path(name).is_file() else Path(name)
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_BYTES + 1)
    except OSError as error:
        hint = f" As a shipped name: {unknown('campaign', name, shipped)}" if name == file.stem else ""
        raise InputError(f"Cannot read {name}: {error.strerror}.{hint}") from None
    playbooks: dict[str, Path] = {}

    def is_own_kind(kind: str) -> bool:
        if kind not in playbooks and re.fullmatch(r"\w[\w-]{0,99}", kind):
            places = (file.parent / folder / f"{kind}{end}" for folder in ("", "faults") for end in (".yml", ".yaml"))
            if found := next((place for place in places if place.is_file() and place != file), None):
                playbooks[kind] = found.absolute()
        return kind in playbooks

    chosen, home = [normalize("NFC", each) for each in only], file.parent.resolve()
    loaded = load(content, name, venue.scope, chosen, is_own_kind, str(home), partial(venue.topology, home), repeats)
    read = CampaignFile(loaded.campaign, loaded.plan, loaded.resolved_text, loaded.planner, playbooks, venue.listing)
    if any(trial.job.files for trial in read.plan.trials):
        require_files(venue.described(), read.plan.trials)
    if playbooks:
        from ibtestbed.engine import arming

        arming.commands(venue.described(), read.plan.trials, playbooks, only_own=True)
    return read
