"""Picks the cheapest schedule for a collective."""

from collections.abc import Sequence
from typing import Any

from onemesh.collectives.algorithms import build
from onemesh.collectives.group import locate
from onemesh.collectives.schedule import Schedule
from onemesh.topology.model import Topology


def choose(
    collective: str,
    hosts: Sequence[str],
    nbytes: int,
    *,
    topology: Topology | None = None,
    calibration: Any = None,
    algorithm: str | None = None,
    root: int = 0,
) -> Schedule:
    """The schedule for ranks on `hosts`, whose full buffer has `nbytes`."""
    group = locate(hosts, topology)
    return build(collective, algorithm or ("direct" if group.hosts == 1 else "ring"), group, root)
