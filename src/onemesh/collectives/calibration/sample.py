"""One timing of a collective."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """`hosts` has each rank's host, and `nbytes` is the full buffer. A log does not name its algorithm."""

    collective: str
    algorithm: str | None
    hosts: tuple[str, ...]
    nbytes: int
    seconds: float
    racks: tuple[str | None, ...] = ()  # each rank's RACK_ID
