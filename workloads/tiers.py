"""A service in tiers. The device asks every tier at once, and takes the answer of the highest that came in time."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from replicas import FAILURES, Address, Client
from runtime import report
from services import Request, Service, answer

_PATIENCE_S = 1.0


class Device(Client):
    """The first tier, which makes the requests, and answers them itself too. ``addresses`` are the other tiers'."""

    def __init__(self, service: Service, addresses: list[Address], options: argparse.Namespace) -> None:
        super().__init__(addresses, _PATIENCE_S)
        self._service = service
        self._addresses = addresses
        self._options = options
        self._worker = ThreadPoolExecutor(1)
        self._rights: list[list[bool]] = [[] for _ in options.tiers]  # Each tier's answers, taken or not.
        self._asking: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        super().close()
        for tier, rights in zip(self._options.tiers, self._rights):
            report(tier=tier["name"], tier_accuracy=sum(rights) / len(rights) if rights else None)

    async def _route(self, request: Request, closing: float) -> None:
        """A request that falls back has waited for the better answer until its deadline, and that is its latency."""
        deadline_s = self._options.deadline if request.number else closing - request.due
        copies = [Request(self._service, request.number, request.due) for _ in self._options.tiers]
        tasks = [asyncio.create_task(self._ask_tier(place, copy)) for place, copy in enumerate(copies)]
        for task in tasks:
            self._asking.add(task)
            task.add_done_callback(self._asking.discard)
        for place in reversed(range(len(tasks))):
            await asyncio.wait([tasks[place]], timeout=max(0.0, request.due + deadline_s - time.monotonic()))
            if copies[place].is_answered and copies[place].latency_s <= deadline_s:
                break
        else:
            await tasks[0]  # Nothing came in time, so the device's own answer is given late.
        taken = copies[place]
        latency_s = max(taken.latency_s, min(time.monotonic() - request.due, deadline_s))
        request.labels = taken.labels
        taken.end(latency_s=latency_s, tier=self._options.tiers[place]["name"])

    async def _ask_tier(self, place: int, request: Request) -> None:
        """A late answer is still awaited, so that its connection can be used again."""
        if place:
            await asyncio.sleep(self._options.tiers[place].get("round_trip", 0))
            with contextlib.suppress(*FAILURES):
                await self._ask(self._addresses[place - 1], request, self._options.timeout)
        else:
            await self._loop.run_in_executor(self._worker, answer, self._service, request)
        if request.number and request.is_answered:
            self._rights[place].append(request.is_right)
