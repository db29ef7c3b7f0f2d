"""The ways to write `boundary=`, brought to one: a (low, high) pair for each axis."""

import numbers
from collections.abc import Mapping
from typing import Any

from onemesh.science.stencil.scheme import Boundary, Side

_WORDS = {"periodic": "periodic", "circular": "periodic", "replicate": "replicate", "reflect": "reflect"}


def boundary_of(given: Any, name: str, ndim: int) -> Boundary:
    """The boundary of the field `name`."""
    if isinstance(given, Mapping):
        given = given.get(name, 0)
    if not isinstance(given, list | tuple):
        given = [given] * ndim
    elif isinstance(given, tuple) and ndim == 1 and len(given) == 2:
        given = [given]
    if len(given) != ndim:
        raise ValueError(
            f"boundary {given!r} has {len(given)} entries, but {name} has {ndim} dimension(s): "
            "give one for each axis."
        )
    return tuple(map(_pair, given))


def check_boundary(given: Any) -> None:
    """Raise for what is wrong on any grid."""
    for of_field in given.values() if isinstance(given, Mapping) else [given]:
        for entry in of_field if isinstance(of_field, list | tuple) else [of_field]:
            _pair(entry)


def _pair(entry: Any) -> tuple[Side, Side]:
    if not isinstance(entry, list | tuple):
        return _side(entry), _side(entry)
    if len(entry) != 2:
        raise ValueError(f"boundary entry {entry!r} must be one value or a (low, high) pair.")
    return _side(entry[0]), _side(entry[1])


def _side(side: Any) -> Side:
    if isinstance(side, numbers.Real):
        return float(side)
    if isinstance(side, str) and side in _WORDS:
        return _WORDS[side]
    raise ValueError(f'boundary {side!r} must be a number, "periodic", "replicate" or "reflect".')
