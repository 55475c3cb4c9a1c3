"""A twin's topology, kept beside its logs for its daemon and for later commands."""

import pickle
from pathlib import Path

from ibtestbed.fabric.topology import Topology

_NAME = "topology.pickle"  # Only its owner can enter the folder.


def write(folder: Path, topology: Topology) -> None:
    (folder / _NAME).write_bytes(pickle.dumps(topology))


def read(folder: Path) -> Topology:
    topology: Topology = pickle.loads((folder / _NAME).read_bytes())
    return topology
