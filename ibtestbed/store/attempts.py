"""Finds the attempts at a trial in a run folder, and reads what is left of their files."""

import codecs
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from ibtestbed.campaign.plan import Trial
from ibtestbed.fabric.topology import Port
from ibtestbed.store.records import Event, FaultChanged, PortSample, RankExited, Swept, TrialEnded, TrialStarted
from ibtestbed.store.trial_writer import COUNTERS, EVENTS

_EVENT: TypeAdapter[Event] = TypeAdapter(Event)
_SAMPLE = TypeAdapter(PortSample)

_Line = TypeVar("_Line")


@dataclass(frozen=True)
class TrialRecord:
    trial: Trial
    events: list[Event]  # Never empty: if none can be read, one says that the trial broke, and why.
    samples: list[PortSample]
    attempt: int = 1
    # Why the events, or the counters, are not whole. Each is empty if they are.
    events_damage: str = ""
    counters_damage: str = ""

    @property
    def is_done(self) -> bool:
        """Whether the trial reached its own end, and its record is whole. A baseline's job must have succeeded."""
        if self.events_damage or self.counters_damage or not _reached_its_end(self.events):
            return False
        succeeded = {event.rank for event in self.events if isinstance(event, RankExited) and event.code == 0}
        has_hung = any(isinstance(event, TrialEnded) and event.ending == "hung" for event in self.events)
        return not self.trial.is_baseline or (self.trial.job.vital_ranks <= succeeded and not has_hung)


def next_attempt(trials: Path, trial: Trial) -> Path:
    """The folder for a new attempt. Its number is above that of every attempt in the folder ``trials``."""
    _list_attempts.cache_clear()
    number = max(_attempts(trials, trial), default=0) + 1
    _list_attempts.cache_clear()
    return trials / (trial.id if number == 1 else f"{trial.id}.{number}")


def read_trial(trials: Path, trial: Trial, ports: Container[Port]) -> TrialRecord | None:
    """The last attempt that reached its end, or else the last that was begun. ``ports`` are the fabric's."""
    chosen = None
    for number, name in sorted(_attempts(trials, trial).items(), reverse=True):
        events, damage = read_lines(trials / name / EVENTS, _EVENT, f"trials/{name}/{EVENTS}")
        if not events and not damage and _has_counters(trials / name):
            damage = f"trials/{name}/{EVENTS} is empty"
        if _reached_its_end(events):
            chosen = number, name, events, damage
            break
        if not chosen and (events or damage):
            chosen = number, name, events, damage
    if not chosen:
        return None
    number, name, events, damage = chosen
    samples, counters_damage = _read_counters(trials / name, events, ports)
    damage = damage or _inconsistency(trial, events, samples, f"trials/{name}/{EVENTS}")
    if damage:
        events = _without_orphans(events)
    if not events:
        last = samples[-1].t if samples else trials.stat().st_mtime
        events = [TrialEnded(t=last, ending="broken", reason=damage)]
    return TrialRecord(trial, events, samples, number, damage, counters_damage)


def read_lines(
    file: Path, adapter: TypeAdapter[_Line], name: str, is_sound: Callable[[_Line], bool] = lambda _: True
) -> tuple[list[_Line], str]:
    """The lines that can be read, and what is wrong with the rest. That sentence calls the file ``name``."""
    records: list[_Line] = []
    damaged: list[int] = []
    is_cut = False
    read = adapter.validator.validate_json
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    record = read(line.removeprefix(codecs.BOM_UTF8))
                except ValidationError:
                    record = None
                if record is not None and is_sound(record):
                    records.append(record)
                elif line.removeprefix(codecs.BOM_UTF8).strip():
                    damaged.append(number)
                    is_cut = not line.endswith(b"\n")
    except FileNotFoundError:
        return records, f"{name} is missing"
    except OSError as error:
        return records, f"{name} cannot be read: {error.strerror}"
    if len(damaged) > 1:
        return records, f"{name}, line {damaged[0]} is damaged, with {len(damaged) - 1:,} more after it"
    if damaged:
        return records, f"{name}, line {damaged[0]} is {'cut short' if is_cut else 'damaged'}"
    return records, ""


def _inconsistency(trial: Trial, events: list[Event], samples: list[PortSample], name: str) -> str:
    """What shows that sound lines were lost, doubled or brought from elsewhere, if anything does."""
    starts = [event for event in events if isinstance(event, TrialStarted)]
    if len(starts) > 1:
        return f"{name} has the start of more than one trial"
    if starts and starts[0].trial not in (None, trial.id):
        return f"{name} is the record of another trial, {starts[0].trial}"
    swept = {event.sweep for event in events if isinstance(event, Swept)}
    # A run that was killed may have written its last sweep's samples, and not the event that follows them.
    last = max(swept, default=0)
    if lost := {sample.sweep for sample in samples if 0 < sample.sweep < last} - swept:
        return f"{name} has lost lines: it lacks {len(lost):,} of the sweeps that the counters tell of"
    return ""


def _without_orphans(events: list[Event]) -> list[Event]:
    """What a fault did after its start cannot be placed if the line of that start is lost."""
    started = {event.fault for event in events if isinstance(event, FaultChanged) and event.phase == "started"}
    return [
        event
        for event in events
        if not isinstance(event, FaultChanged) or event.fault in started or event.phase in ("skipped", "refused")
    ]


def _read_counters(folder: Path, events: list[Event], ports: Container[Port]) -> tuple[list[PortSample], str]:
    """A file that lost whole lines looks sound, so it is checked against the sweeps that the events tell of."""

    def is_sound(sample: PortSample) -> bool:
        """A line with one wrong letter is still JSON. The two data counters are always read together."""
        return sample.port in ports and ("port_xmit_data" in sample.counters) == ("port_rcv_data" in sample.counters)

    name = f"trials/{folder.name}/{COUNTERS}"
    samples, damage = read_lines(folder / COUNTERS, _SAMPLE, name, is_sound)
    swept = {event.sweep for event in events if isinstance(event, Swept)}
    lost = swept - {sample.sweep for sample in samples}
    if lost and not damage:
        damage = f"{name} lacks {len(lost):,} of the trial's {len(swept):,} sweeps"
    return samples, damage


def _has_counters(folder: Path) -> bool:
    return (folder / COUNTERS).is_file() and (folder / COUNTERS).stat().st_size > 0


def _reached_its_end(events: list[Event]) -> bool:
    return any(isinstance(event, TrialEnded) and event.ending in ("finished", "hung") for event in events)


def _attempts(trials: Path, trial: Trial) -> dict[int, str]:
    """The names of their folders, by number. Any number may be absent, since users delete failed attempts."""
    if not trials.is_dir():
        return {}
    status = trials.stat()
    return _list_attempts(trials.absolute(), (status.st_mtime_ns, status.st_nlink)).get(trial.id, {})


@lru_cache(2)
def _list_attempts(trials: Path, _version: tuple[int, int]) -> dict[str, dict[int, str]]:
    """The list is kept until the folder changes, so that a run of many trials is not listed once for each."""
    found: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for folder in trials.iterdir():
        trial_id, dot, number = folder.name.partition(".")
        if not dot or number.isdecimal():
            found[trial_id][int(number or 1)] = folder.name
    return found
