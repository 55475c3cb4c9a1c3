"""Starts a job's ranks through the fork server, and puts what they print in the outbox."""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import secrets
import signal
import socket
import subprocess
import threading
from pathlib import Path
from typing import Any

from . import flows, processes
from .folder import Session, locked, wait_for
from .outbox import Outbox, Pipes
from .tools import ranks

_FIRST_LOOK_S = 0.4
_ENOUGH_BYTES = 32_000


class ForkServer:
    """The server lives for as long as some agent stays connected to it."""

    def __init__(self, session: Session, order: dict[str, Any]) -> None:
        self._path = order["socket"]
        self._argv = [order["python"], str(session.folder.root / "workloads.pyz"), *order["options"]]
        self._identity: dict[str, Any] = {}
        self.env = dict(os.environ)
        if order["user"]:  # The agent is root by sudo, and the job must not be.
            user = pwd.getpwnam(order["user"])
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            self._identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
            self.env.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
        self._hold: socket.socket | None = None

    def hold(self) -> None:
        """Start the server unless it is there. It imports torch in the background."""
        previous, self._hold = self._hold, self.connect()
        if previous:
            previous.close()

    def connect(self) -> socket.socket:
        link = socket.socket(socket.AF_UNIX)
        with locked(Path(f"{self._path}.lock")):
            if link.connect_ex(self._path) == 0:
                return link
            Path(self._path).unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(self._path)
                listener.listen(128)
                subprocess.Popen(
                    self._argv, stdin=listener.fileno(), env=self.env, start_new_session=True, **self._identity
                )
                link.connect(self._path)
        return link


class Rank:
    """The server kills the rank when this connection closes, so no rank outlives its agent."""

    def __init__(self, session: Session, server: ForkServer, outbox: Outbox, order: dict[str, Any]) -> None:
        self._session = session
        self._outbox = outbox
        self._tags = {"trial": order["trial"], "rank": order["rank"]}
        server.hold()
        self._link = server.connect()
        self._pid = 0
        self._ended = threading.Event()
        self._rendezvous: int = order["rendezvous_port"]
        self._flips = f"ibtestbed-flips-{secrets.token_hex(8)}"
        env = {**server.env, **order["env"], "IBTESTBED_FLIPS": self._flips}
        request = json.dumps({key: order[key] for key in ("module", "argv", "folder", "scratch")} | {"env": env})
        out, out_end = os.pipe()
        errors, errors_end = os.pipe()
        handles = [
            out_end,
            errors_end,
            *(os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts")),
        ]
        socket.send_fds(self._link, [b"\n"], handles)
        self._link.sendall(request.encode() + b"\n")
        for handle in handles:
            os.close(handle)
        self._pipes = Pipes([out, errors], outbox, self._tags)
        for work in (self._pipes.follow, self._await_exit, self._watch_flows):
            threading.Thread(target=work, daemon=True).start()

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)

    def freeze(self) -> None:
        """Before any rank is aborted, so that the others' stacks are of the hang and not of its end."""
        processes.signal_all(self._family(), signal.SIGSTOP)
        self._pipes.drain()
        self._outbox.put("frozen", **self._tags)

    def abort(self) -> None:
        """Python prints its threads' stacks as it dies. Children go first, one at a time, so that these do not mix."""
        for pid in reversed(self._family()):
            self._pipes.drain(then=f"{processes.describe(pid)}\n")
            processes.signal_all([pid], signal.SIGABRT)
            processes.signal_all([pid], signal.SIGCONT)
            wait_for(lambda: not processes.is_alive(pid), 2.0)  # noqa: B023
            self._ended.wait(0.1)  # For its last lines to be read.

    def _family(self) -> list[int]:
        return processes.family(self._pid) if self._pid and not self._ended.is_set() else []

    def _watch_flows(self) -> None:
        """Until they have carried enough to show which network the job uses."""
        pause_s = _FIRST_LOOK_S
        seen: list[dict[str, Any]] = []
        while sum(flow["bytes"] for flow in seen) < _ENOUGH_BYTES and not self._ended.wait(pause_s):
            pause_s *= 1.05
            if (found := flows.between_hosts(self._family(), self._rendezvous)) and found != seen:
                self._outbox.put("flows", flows=(seen := found), **self._tags)

    def _await_exit(self) -> None:
        code = None  # The server itself went away.
        with self._link, self._link.makefile("rb") as answers, contextlib.suppress(OSError, ValueError):
            self._pid = int(answers.readline())
            ranks.enrol(self._session.folder, self._pid, self._flips)
            code = int(answers.readline())
        self._ended.set()
        self._pipes.close()
        self._outbox.put("exit", code=code, **self._tags)
