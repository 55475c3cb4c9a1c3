"""Reaches the InfluxDB on the inventory's monitoring host, which listens only there."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ibtestbed.errors import LabError
from ibtestbed.labs.cluster.members import Member
from ibtestbed.labs.shell import hang_up
from ibtestbed.store.influx_server import Server


@contextmanager
def influxdb_on(member: Member) -> Iterator[Server]:
    """Through the inventory's own connection, so the password never crosses the network in the clear."""
    settings = member.settings
    if not settings.influxdb_password:
        raise LabError(f"The inventory has no ibtestbed_influxdb_password for {member.name}.")
    there = f"{settings.influxdb_address.replace('0.0.0.0', '127.0.0.1')}:{settings.influxdb_port}"
    server = Server(f"http://{there}", token=f"ibtestbed:{settings.influxdb_password}")
    if not member.login.is_ssh:
        yield server
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        here = f"127.0.0.1:{probe.getsockname()[1]}"
    program, *options = member.login.enter
    tunnel = replace(member.login, enter=(program, "-oExitOnForwardFailure=yes", "-L", f"{here}:{there}", *options))
    # It ends when its stdin closes, and so with this process.
    with tempfile.TemporaryFile() as errors, tunnel.open(["sh", "-c", "echo open; exec cat"], errors) as process:
        try:
            assert process.stdout
            if b"open\n" not in process.stdout:
                errors.seek(0)
                raise LabError(f"{member.name} is unreachable: {errors.read().decode(errors='replace').strip()}")
            yield replace(server, url=f"http://{here}")
        finally:
            hang_up(process)
