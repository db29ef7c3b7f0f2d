"""The settings that choose schedules. They need no torch, so a controller can read them before workers start."""

import os
from dataclasses import dataclass

from onemesh.collectives.calibration.file import Calibration, calibration_file, load_calibration
from onemesh.collectives.schedules.algorithms import check_algorithm
from onemesh.topology.model import Topology


@dataclass(frozen=True)
class Settings:
    """They must be the same on all members of a group."""

    topology: Topology | None = None
    calibration: Calibration | None = None
    algorithm: str | None = None


def complete(topology: Topology | None = None, calibration: Calibration | None = None) -> Settings:
    """Fill in what was not given from the environment."""
    if topology is None and os.environ.get("ONEMESH_TOPOLOGY"):
        # Imported only if needed: every worker comes through here as it starts.
        from onemesh.topology.readers import read_topology, topology_files

        topology = read_topology(topology_files())
    if calibration is None and (path := calibration_file()):
        calibration = load_calibration(path)
    algorithm = os.environ.get("ONEMESH_ALGORITHM")
    return Settings(topology, calibration, check_algorithm(algorithm) if algorithm else None)
