"""Finds the user's InfluxDB, or runs a private one on loopback."""

import os
import signal
import socket
import subprocess
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import urllib3

from ibtestbed import paths
from ibtestbed.errors import InputError, LabError
from ibtestbed.slot import Slot, wait_until

DATABASE = "ibtestbed"


@dataclass(frozen=True)
class Server:
    url: str
    bucket: str = DATABASE
    org: str = "-"  # Only InfluxDB 2.x has organisations.
    token: str = field(default="", repr=False)


def from_environment() -> Server | None:
    url, token, org, bucket = (
        os.environ.get(f"IBTESTBED_INFLUX_{name}", "").strip() for name in ("URL", "TOKEN", "ORG", "BUCKET")
    )
    if not url:
        return None
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise InputError(
            "IBTESTBED_INFLUX_URL must look like http://HOST:8086. "
            "A token, or USER:PASSWORD, goes in IBTESTBED_INFLUX_TOKEN."
        )
    return Server(url.rstrip("/"), bucket or DATABASE, org or "-", token)


def _slot() -> Slot:
    return Slot(paths.home() / "influxdb")


def find() -> Server | None:
    """The user's server, else the private one that is up."""
    if server := from_environment():
        return server
    holder = _slot().holder()
    return Server(holder["url"]) if holder else None


def stop_private() -> None:
    _slot().end_holder(signal.SIGTERM)


@contextmanager
def standing_or_throwaway() -> Iterator[Server]:
    """The user's server, else the private one that is up, else one that ends with this block or this process."""
    if server := find():
        yield server
        return
    server = start_private(tethered=True)
    try:
        yield server
    finally:
        stop_private()


def start_private(tethered: bool) -> Server:
    """Its data stays in the state folder from one start to the next."""
    if not (program := paths.find_program("influxd")):
        raise LabError(
            "influxd is not installed. Run `ibtestbed setup`, or set IBTESTBED_INFLUX_URL to your own server."
        )
    slot = _slot()
    if (lock := slot.take()) is None:
        raise LabError(f"Another command is starting InfluxDB in {slot.folder}. Try again.")
    address = f"127.0.0.1:{_free_port()}"
    settings = {
        "BIND_ADDRESS": "127.0.0.1:0",
        "REPORTING_DISABLED": "true",
        "META_DIR": slot.folder / "meta",
        "DATA_DIR": slot.folder / "data",
        "DATA_WAL_DIR": slot.folder / "wal",
        "DATA_QUERY_LOG_ENABLED": "false",
        "HTTP_BIND_ADDRESS": address,
        "HTTP_LOG_ENABLED": "false",
        "HTTP_PPROF_ENABLED": "false",
        "MONITOR_STORE_ENABLED": "false",
    }
    tether = ["setpriv", "--pdeathsig", "TERM"] if tethered else []
    with lock, (slot.folder / "influxd.log").open("wb") as log:
        process = subprocess.Popen(
            [*tether, program, "run", "-config", os.devnull],
            env={"PATH": paths.search_path(), "HOME": str(slot.folder)}
            | {f"INFLUXDB_{name}": str(value) for name, value in settings.items()},
            stdin=lock,
            stdout=log,
            stderr=log,
            cwd=slot.folder,
            start_new_session=True,
        )
    server = Server(f"http://{address}")
    try:
        wait_until(lambda: process.poll() is not None or _create_database(server), 60, 0.05)
        if not _create_database(server):
            raise LabError(f"InfluxDB did not start; see {log.name}. IBTESTBED_INFLUX_URL selects another server.")
    except BaseException:
        process.kill()
        process.wait()
        raise
    slot.publish(process.pid, url=server.url)
    return server


def _free_port() -> int:
    """The one used last time, if it is free, so that a saved data source keeps working."""
    file = _slot().folder / "port"
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", int(file.read_text())))
        except (OSError, ValueError):
            probe.bind(("127.0.0.1", 0))
        port = int(probe.getsockname()[1])
    file.write_text(str(port))
    return port


def _create_database(server: Server) -> bool:
    query = {"q": f"CREATE DATABASE {DATABASE}"}
    try:
        return urllib3.request("POST", f"{server.url}/query", fields=query, retries=False, timeout=5).status == 200
    except urllib3.exceptions.HTTPError:
        return False
