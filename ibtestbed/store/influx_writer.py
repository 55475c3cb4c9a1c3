"""Streams points to InfluxDB in the background. A run never waits for it, and never fails with it."""

import threading
from collections import deque
from collections.abc import Callable
from http import HTTPStatus

import urllib3
from influxdb_client import InfluxDBClient
from influxdb_client.client.write_api import SYNCHRONOUS
from influxdb_client.rest import ApiException

from ibtestbed.store.influx_server import Server

_INTERVAL_S = 0.5
_BATCH = 5000
_BACKLOG = 200_000  # About 50 MB, or a quarter of an hour of the twin.


class InfluxWriter:
    def __init__(self, server: Server, warn: Callable[[str], None]) -> None:
        self._server = server
        self._warn = warn
        self._client = InfluxDBClient(server.url, server.token or None, org=server.org, timeout=5000, retries=False)
        self._has_v2 = True
        self._waiting: deque[str] = deque()
        self._missing = 0
        self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stream, daemon=True)
        self._thread.start()

    def add(self, line: str) -> None:
        if len(self._waiting) < _BACKLOG:
            self._waiting.append(line)
        else:
            self._missing += 1

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._client.close()
        if missing := self._missing + len(self._waiting):
            self._warn(f"InfluxDB lacks {missing:,} points of this run. The run folder has them all.")

    def _stream(self) -> None:
        while not self._closing.wait(_INTERVAL_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(_BATCH, len(self._waiting)))]
            try:
                self._post("\n".join(batch))
            except (ApiException, urllib3.exceptions.HTTPError, OSError) as error:
                self._report(error)
                if getattr(error, "status", None) in (
                    HTTPStatus.BAD_REQUEST,
                    HTTPStatus.UNPROCESSABLE_ENTITY,
                ):
                    self._missing += len(batch)  # Sending the same points again would not help.
                else:
                    self._waiting.extendleft(reversed(batch))
                return
            self._failing = False

    def _report(self, error: Exception) -> None:
        if not self._failing:
            why = f"{error.status} {error.message or error.reason}" if isinstance(error, ApiException) else "no answer"
            self._warn(f"InfluxDB at {self._server.url} is not taking points ({why}). The run goes on, and will retry.")
        self._failing = True

    def _post(self, body: str) -> None:
        if self._has_v2:
            try:
                self._client.write_api(SYNCHRONOUS).write(self._server.bucket, record=body)
                return
            except ApiException as error:
                if error.status != HTTPStatus.NOT_FOUND or not (error.headers or {}).get(
                    "X-Influxdb-Version", ""
                ).startswith("1."):
                    raise
                self._has_v2 = False
        # Before 1.8, InfluxDB has only its own endpoint. Debian 12 ships 1.6.
        user, colon, password = self._server.token.partition(":")
        login = urllib3.make_headers(basic_auth=f"{user}:{password}") if colon else {}
        self._client.api_client.request(
            "POST",
            f"{self._server.url}/write",
            query_params=[("db", self._server.bucket)],
            headers={"Content-Type": "text/plain; charset=utf-8", **login},
            body=body.encode(),
        )
