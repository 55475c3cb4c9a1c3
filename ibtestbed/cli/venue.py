"""The lab that a campaign is for, and the InfluxDB that goes with it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from ibtestbed.cli.output import warn
from ibtestbed.cli.where import LabKind, Where
from ibtestbed.errors import LabError
from ibtestbed.fabric.scope import Scope
from ibtestbed.fabric.topology import Topology
from ibtestbed.labs.lab import Lab
from ibtestbed.labs.twin import lifecycle

if TYPE_CHECKING:
    from ibtestbed.labs.cluster.assembly import Cluster
    from ibtestbed.store.influx_server import Server


class Venue:
    """A cluster is surveyed when it is first needed. A twin is not started until it is opened."""

    def __init__(self, where: Where) -> None:
        self._where = where
        self._is_twin = where.kind == LabKind.TWIN

    @cached_property
    def _cluster(self) -> "Cluster":
        return self._where.cluster()

    @cached_property
    def lab(self) -> Lab:
        return self._cluster.lab()

    @property
    def is_shared(self) -> bool:
        return not self._is_twin and self.lab.is_shared

    def scope(self, topology: Topology) -> Scope:
        return lifecycle.scope(topology) if self._is_twin else self.lab.scope

    def described(self, topology: Topology) -> Lab:
        """Nothing is started."""
        return lifecycle.describe(topology, None, {}) if self._is_twin else self.lab

    def open(self, topology: Topology) -> AbstractContextManager[Lab]:
        return lifecycle.standing_or_throwaway(topology) if self._is_twin else nullcontext(self.lab)

    @contextmanager
    def influxdb(self) -> Iterator["Server | None"]:
        """The user's own, else the monitoring host's, else a private one. On a cluster, a run can do without."""
        from ibtestbed.labs.cluster.members import in_group
        from ibtestbed.labs.cluster.monitoring import influxdb_on
        from ibtestbed.store import influx_server

        watchers = [] if self._is_twin else in_group(self._cluster.members, "monitoring")
        is_remote = watchers and not influx_server.from_environment()
        with ExitStack() as stack:
            try:
                server = stack.enter_context(
                    influxdb_on(watchers[0]) if is_remote else influx_server.standing_or_throwaway()
                )
            except LabError as error:
                if self._is_twin:
                    raise
                warn(f"{error} The run goes on without InfluxDB; its folder will hold everything.")
                server = None
            yield server
