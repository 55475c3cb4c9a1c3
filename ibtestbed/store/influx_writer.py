"""Streams points to InfluxDB in the background. Nothing waits for it, or fails with it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from http import HTTPStatus

import urllib3
from influxdb_client import InfluxDBClient
from influxdb_client.client.write_api import SYNCHRONOUS
from influxdb_client.rest import ApiException

from ibtestbed.store.influx_server import Server
from ibtestbed.store.spool import Spool

_INTERVAL_S = 0.5
_BATCH = 5000
_HOPELESS = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)  # Sending the same points again would not help.


class InfluxWriter:
    """What the server does not take waits in the spool."""

    def __init__(self, server: Server, warn: Callable[[str], None], spool: Spool) -> None:
        self.refused = 0
        self._server = server
        self._warn = warn
        self._spool = spool
        self._client = InfluxDBClient(server.url, server.token or None, org=server.org, timeout=5000, retries=False)
        self._has_v2 = True
        self._waiting: deque[str] = deque()
        self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stream, daemon=True)
        self._thread.start()

    def add(self, *lines: str) -> None:
        self._waiting.extend(lines)

    def send_now(self, lines: Sequence[str]) -> bool:
        """Whether the server took them all."""
        batches = ("\n".join(lines[start : start + _BATCH]) for start in range(0, len(lines), _BATCH))
        return all(map(self._send, batches)) and not self.refused

    @property
    def missing(self) -> int:
        return self.refused + self._spool.dropped + self._spool.waiting

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._client.close()

    def _stream(self) -> None:
        while not self._closing.wait(_INTERVAL_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        """New points go first, so that a dashboard is live while the spool drains."""
        is_taking = True
        while is_taking or self._waiting:
            if self._waiting:
                body = "\n".join(self._waiting.popleft() for _ in range(min(_BATCH, len(self._waiting))))
                try:
                    if not (is_taking := is_taking and self._send(body)):
                        self._spool.put(body)
                except Exception as error:  # Were this thread to die, points would pile up unsent and uncounted.
                    if not self.refused:
                        self._warn(f"InfluxDB will lack some points, which could be neither sent nor kept: {error}")
                    self.refused += body.count("\n") + 1
            elif not (kept := self._spool.oldest()):
                return
            elif is_taking := self._send(kept):
                self._spool.drop_oldest()

    def _send(self, body: str) -> bool:
        """False if it is worth another try."""
        try:
            self._post(body)
        except (ApiException, urllib3.exceptions.HTTPError, OSError) as error:
            if not self._failing:
                why = (
                    f"{error.status} {error.message or error.reason}"
                    if isinstance(error, ApiException)
                    else "no answer"
                )
                self._warn(f"InfluxDB at {self._server.url} is not taking points ({why}). It will be tried again.")
            self._failing = True
            if is_hopeless := getattr(error, "status", None) in _HOPELESS:
                self.refused += body.count("\n") + 1
            return is_hopeless
        self._failing = False
        return True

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
