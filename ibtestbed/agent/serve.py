"""The agent proper: takes the controller's orders for as long as its lease lasts."""

from __future__ import annotations

import json
import os
import queue
import subprocess
import sys
import threading
from typing import IO, Any

from . import injector
from .folder import Session
from .jobs import ForkServer, Rank


def start(role: str, session: Session, keep: IO[bytes] | None = None) -> subprocess.Popen[bytes]:
    """Start one of the agent's processes, out of reach of the caller's signals. It holds ``keep`` open."""
    with (session.path / "agent.log").open("ab") as log:
        argv = [sys.executable, "-IS", sys.argv[0], role, session.name]
        return subprocess.Popen(
            argv, stdin=keep or subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True
        )


class Agent:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._server: ForkServer | None = None
        self._ranks: list[Rank] = []
        self._faults: dict[str, threading.Event] = {}

    def serve(self) -> None:
        orders: queue.Queue[dict[str, Any]] = queue.Queue()

        def read_orders() -> None:
            # Opened for writing too, so that it stays open while the controller reconnects.
            for line in os.fdopen(os.open(self._session.commands, os.O_RDWR), "rb"):
                orders.put(json.loads(line))

        threading.Thread(target=read_orders, daemon=True).start()
        watchdog = start("watchdog", self._session)
        while self._session.is_live():
            if watchdog.poll() is not None:
                watchdog = start("watchdog", self._session)
            try:
                self._obey(orders.get(timeout=0.2))
            except queue.Empty:
                continue
        self._stop()
        # A watchdog that was killed just now would leave its faults behind.
        if watchdog.wait():
            start("watchdog", self._session).wait()

    def _obey(self, order: dict[str, Any]) -> None:
        if order["do"] == "warm":
            self._server = ForkServer(self._session, order["python"], order["socket"], order["yielding"])
            self._server.hold()
        elif order["do"] == "launch":
            assert self._server
            self._ranks.append(Rank(self._session, self._server, order))
        elif order["do"] == "fire":
            cancelled = self._faults[order["fault"]] = threading.Event()
            threading.Thread(target=injector.fire, args=(self._session, order, cancelled)).start()
        elif order["do"] == "stop":
            self._stop()

    def _stop(self) -> None:
        """End the ranks, and call off the faults."""
        for fault, cancelled in self._faults.items():
            cancelled.set()
            (self._session.path / f"{fault}.off").touch()
        for rank in self._ranks:
            rank.stop()
        self._faults, self._ranks = {}, []
