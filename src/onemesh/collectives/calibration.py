"""Measured costs, and the file that holds them."""

from dataclasses import dataclass

from onemesh.collectives.network import Costs


@dataclass(frozen=True)
class Sample:
    """One timing. `hosts` has each rank's host; `nbytes` is the full buffer; `algorithm` may be unknown."""

    collective: str
    algorithm: str | None
    hosts: tuple[str, ...]
    nbytes: int
    seconds: float


@dataclass(frozen=True)
class Calibration:
    costs: Costs | None = None
