"""The controller's end of the line to each node's agent."""

import contextlib
import itertools
import json
import queue
import secrets
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ibtestbed.errors import LabError
from ibtestbed.labs.lab import Host, Lab
from ibtestbed.store.records import ClockOffset

_PING_S = 0.25
_REPLY_LIMIT_S = 20.0
_RECONNECTS = 3

_WALL_LESS_MONOTONIC = time.time() - time.monotonic()


def now() -> float:
    """The run's clock: the time of day, but never stepped."""
    return time.monotonic() + _WALL_LESS_MONOTONIC


@dataclass(frozen=True)
class Message:
    """An event from a node's spool."""

    t: float
    body: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    t: float
    code: int
    output: str


class Node:
    def __init__(self, host: Host, session: str, inbox: queue.Queue[Message]) -> None:
        self.host = host
        self.clock = ClockOffset(offset_s=0, uncertainty_s=0)
        self.closed = threading.Event()
        self._session = session
        self._inbox = inbox
        self._spool_offset = 0
        self._ids = itertools.count()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self._line = threading.Lock()
        self._process = self._attach()
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._keep_lease, daemon=True).start()

    def order(self, do: str, **details: object) -> None:
        with self._line, contextlib.suppress(OSError, ValueError):
            assert self._process.stdin
            self._process.stdin.write(json.dumps({"do": do, **details}).encode() + b"\n")
            self._process.stdin.flush()
            return
        raise LabError(f"the line to {self.host.name} is down")

    def run(self, *argv: str) -> Answer:
        reply = self._ask("run", argv=argv)
        return Answer(reply["at"] - self.clock.offset_s, reply["code"], reply["output"])

    def synchronise(self) -> None:
        """Measure the node's clock against the run's, by the quickest of a few round trips."""
        trips = []
        for _ in range(8):
            sent, at, back = now(), self._ask("ping")["at"], now()
            trips.append(ClockOffset(offset_s=at - (sent + back) / 2, uncertainty_s=(back - sent) / 2))
        self.clock = min(trips, key=lambda trip: trip.uncertainty_s)

    def close(self) -> None:
        self.closed.set()
        with contextlib.suppress(LabError):
            self.order("end")
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _attach(self) -> "subprocess.Popen[bytes]":
        argv = [
            self.host.python,
            "-IS",
            f"{self.host.folder}/agent.pyz",
            "attach",
            self._session,
            str(self._spool_offset),
        ]
        # A session of its own keeps Ctrl-C from cutting the line that the clean-up needs.
        pipe = subprocess.PIPE
        return subprocess.Popen(
            self.host.command(argv),
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _ask(self, do: str, **details: object) -> dict[str, Any]:
        number = next(self._ids)
        reply = self._waiting[number] = Future()
        try:
            self.order(do, id=number, **details)
            return reply.result(_REPLY_LIMIT_S)
        except TimeoutError:
            raise LabError(f"{self.host.name} did not answer in {_REPLY_LIMIT_S:g} s") from None
        finally:
            del self._waiting[number]

    def _keep_lease(self) -> None:
        while not self.closed.wait(_PING_S):
            with contextlib.suppress(LabError):
                self._ask("ping")

    def _read(self) -> None:
        breaks = 0
        while True:
            with contextlib.suppress(BrokenPipeError), self._process as process:
                assert process.stdout
                for line in process.stdout:
                    if line.endswith(b"\n"):
                        breaks = 0
                        self._take(line)
                self._line.acquire()  # Orders wait for the new line.
            for reply in list(self._waiting.values()):
                if not reply.done():
                    reply.set_exception(LabError(f"the line to {self.host.name} broke"))
            breaks += 1
            given_up = self.closed.is_set() or breaks > _RECONNECTS
            if not given_up:
                self._process = self._attach()
            self._line.release()
            if given_up:
                self.closed.set()
                return

    def _take(self, line: bytes) -> None:
        body = json.loads(line)
        if "over" in body:  # The agent has died, or its lease ran out.
            self.closed.set()
        elif "reply" not in body:
            self._spool_offset += len(line)
            self._inbox.put(Message(body.pop("at") - self.clock.offset_s, body))
        elif reply := self._waiting.get(body["reply"]):
            reply.set_result(body)


class Fleet:
    """One session with the agents of a run's hosts."""

    def __init__(self, lab: Lab, hosts: Sequence[str]) -> None:
        session = secrets.token_hex(6)
        self.inbox: queue.Queue[Message] = queue.Queue()
        self.nodes = {name: Node(lab.hosts[name], session, self.inbox) for name in hosts}
        for name, node in self.nodes.items():
            if name in lab.topology.compute:
                host = node.host
                node.order("warm", python=host.python, socket=host.fork_server, yielding=host.shares_cores)

    def is_whole(self) -> bool:
        return not any(node.closed.is_set() for node in self.nodes.values())

    def close(self) -> None:
        for node in self.nodes.values():
            node.close()
