"""What decides the choice of schedule. It needs no torch, so a controller can read it before starting workers."""

import os
from dataclasses import dataclass
from typing import Any

from onemesh.collectives.choice import choose
from onemesh.topology.model import Topology


@dataclass(frozen=True)
class Settings:
    """What decides the choice of schedule. It must be the same on all members of a group."""

    topology: Topology | None = None
    calibration: Any = None
    algorithm: str | None = None


def complete(topology: Topology | None, calibration: Any) -> Settings:
    """Fill in what was not given from the environment."""
    # The readers are imported only if needed: every worker comes through here as it starts.
    if topology is None and os.environ.get("ONEMESH_TOPOLOGY"):
        from onemesh.topology.readers import read_topology, topology_files

        topology = read_topology(topology_files())
    if calibration is None and (path := os.environ.get("ONEMESH_CALIBRATION")):
        from onemesh.collectives.calibration import load_calibration

        calibration = load_calibration(path)
    if algorithm := os.environ.get("ONEMESH_ALGORITHM") or None:
        choose("all_reduce", ["host"], 1, algorithm=algorithm)  # refuses an unknown name
    return Settings(topology, calibration, algorithm)
