"""Puts the user's HTTP servers under an open-loop load, and prints a JSON line for each request.

It is rank 0, and each other rank runs serve.py. Requests fall due at even intervals, and go to the servers in turn.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import resource
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from questions import BadAnswerError, Questions
from runtime import in_one_line, refuse, report

MOST_IN_FLIGHT = 4096  # Further requests wait their turn, and their latency counts that.
_FAILURES = (OSError, HTTPException, BadAnswerError)
_RETRY_S, _LAST_WORD_S = 0.25, 5.0
_PATIENCE_WITH_REFUSALS_S = 15.0  # A server that calls the request itself wrong is not likely to change its mind.


class Server:
    """One of the user's servers, and the connections to it that are idle."""

    def __init__(self, host: str, address: str, port: int, questions: Questions) -> None:
        self.host = host
        self._address, self._port = address, port
        self._questions = questions
        self._idle: deque[HTTPConnection] = deque()

    def ask(self, number: int, due: float, limit_s: float) -> dict[str, object]:
        """A server may have closed a connection that was idle. Then the request goes by another."""
        while True:
            if (left_s := due + limit_s - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            try:
                link, was_idle = self._idle.pop(), True
                link.sock.settimeout(left_s)
            except IndexError:
                link, was_idle = HTTPConnection(self._address, self._port, left_s), False
            response = None
            try:
                body = self._questions.body(number)
                headers = {"Content-Type": "application/json"} if body else {}
                link.request(self._questions.method, self._questions.path, body, headers)
                response = link.getresponse()
                with response:
                    told = self._questions.read(number, response, due, limit_s)
            except _FAILURES as error:
                link.close()
                if was_idle and response is None and isinstance(error, ConnectionError):
                    continue
                raise
            if link.sock:
                self._idle.append(link)
            return told


class Ranks:
    """The other ranks, each of which says where its server listens, or what is wrong with it."""

    def __init__(self, count: int, until: float) -> None:
        with socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), backlog=count) as door:
            door.settimeout(until - time.monotonic())
            self._links = [door.accept()[0].makefile("rb", buffering=0) for _ in range(count)]
        self.servers: list[tuple[str, str, int]] = []  # Each has its host, its address and its port.
        while len(self.servers) < count:
            if time.monotonic() > until + _LAST_WORD_S:
                refuse("a server never became ready, and its node did not say why")
            self.listen(_RETRY_S)

    def listen(self, timeout_s: float) -> None:
        for link in select.select(self._links, [], [], timeout_s)[0]:
            message = json.loads(link.readline() or '{"problem": "a server was killed before it was ready"}')
            if "problem" in message:
                refuse(message["problem"])
            self.servers.append((message["host"], message["address"], message["port"]))


def await_answer(server: Server, ranks: Ranks, options: argparse.Namespace, until: float) -> float:
    """Ask until the server answers, which is when it is ready. Returns the time that one more request takes."""
    refused_since = math.inf
    while True:
        try:
            server.ask(0, time.monotonic(), max(_RETRY_S, until - time.monotonic()))
            server.ask(0, began := time.monotonic(), max(options.timeout, options.deadline))
            return time.monotonic() - began
        except _FAILURES as error:
            now, is_refusal = time.monotonic(), isinstance(error, BadAnswerError) and 400 <= error.status < 500
            refused_since = min(refused_since, now) if is_refusal else math.inf
            if now > min(until, refused_since + _PATIENCE_WITH_REFUSALS_S):
                advice = "see `path`, `model` and `body`" if is_refusal else "`ready_within` gives it longer"
                said = f"its last answer was {in_one_line(error)}"
                refuse(f"the server on {server.host} never became ready ({advice}): {said}")
        ranks.listen(_RETRY_S)


def drive(servers: Sequence[Server], options: argparse.Namespace) -> None:
    """A request is given up when the transport's timeout has passed since it was due."""
    complaints: set[str] = set()

    def ask(number: int, due: float) -> None:
        server, told = servers[number % len(servers)], dict[str, object]()
        try:
            told = server.ask(number, due, max(options.timeout, options.deadline))
        except _FAILURES as error:
            if len(complaints) < 100 and (complaint := f"{server.host}: {in_one_line(error)}") not in complaints:
                complaints.add(complaint)
                print(f"request {number} was lost at {complaint}", file=sys.stderr, flush=True)
        finally:
            report(request=number, **told)

    with ThreadPoolExecutor(MOST_IN_FLIGHT) as pool:
        start = time.monotonic()
        for place in range(math.ceil(round(options.rate * options.duration, 6))):
            due = start + place / options.rate
            time.sleep(max(0.0, due - time.monotonic()))
            # An error that is no failure of the server's is printed by the future, once this raises it.
            pool.submit(ask, place + 1, due).add_done_callback(Future.result)


def keep_time() -> None:
    """Let many requests be in flight, and have a thread that wakes for one run at once."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    threading.stack_size(512 << 10)
    sys.setswitchinterval(0.0005)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="its name in a request of OpenAI's kind")
    parser.add_argument("--path")
    parser.add_argument("--body", metavar="JSON", help="to post, in which {prompt} stands for each prompt")
    parser.add_argument("--data", type=Path, help="a prompt on each line, or a .csv file of texts and labels")
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--rate", type=float, default=1, help="requests a second")
    parser.add_argument("--duration", type=float, default=20, help="seconds")
    parser.add_argument("--deadline", type=float, default=5, help="seconds")
    parser.add_argument("--timeout", type=float, default=30, help="seconds")
    parser.add_argument("--ready-within", type=float, default=180, metavar="SECONDS")
    parser.add_argument("--check", action="store_true", help="only see that the data loads")
    options = parser.parse_args()
    questions = Questions(options)
    if options.check:
        print("{}")
        return
    keep_time()
    until = time.monotonic() + options.ready_within
    ranks = Ranks(int(os.environ["WORLD_SIZE"]) - 1, until)
    servers = [Server(*place, questions) for place in sorted(ranks.servers)]
    times_s = [await_answer(server, ranks, options, until) for server in servers]
    report(backend="http", capacity_per_s=len(servers) / max(times_s))
    drive(servers, options)


if __name__ == "__main__":
    main()
