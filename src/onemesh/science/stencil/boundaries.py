"""Boundaries as users write them. One whose value is a tensor becomes more fields and more of the program."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onemesh.science.expressions.program import Offset, Program
from onemesh.science.expressions.tracing import Scalar, Symbol, Tracer
from onemesh.science.stencil.scheme import Boundary, Side

GivenSide = Side | complex | torch.Tensor
GivenBoundary = tuple[tuple[GivenSide, GivenSide], ...]

_WORDS = {"periodic": "periodic", "circular": "periodic", "replicate": "replicate", "reflect": "reflect"}


def boundary_of(given: object, name: str, ndim: int) -> GivenBoundary:
    """The boundary of the field `name`, however it was written, as a (low, high) pair for each axis."""
    if isinstance(given, Mapping):
        given = given.get(name, 0)
    if not isinstance(given, list | tuple) or (isinstance(given, tuple) and ndim == 1 and len(given) == 2):
        return (_pair(given),) * ndim
    if len(given) != ndim:
        raise ValueError(
            f"boundary {given!r} has {len(given)} entries, but {name} has {ndim} dimension(s): "
            "give one for each axis."
        )
    return tuple(map(_pair, given))


def check_boundary(given: object) -> None:
    """Raise for what is wrong on any grid."""
    for of_field in given.values() if isinstance(given, Mapping) else [given]:
        for entry in of_field if isinstance(of_field, list | tuple) else [of_field]:
            _pair(entry)


def part_of(boundary: GivenBoundary, part: str | None, name: str) -> GivenBoundary:
    """For the "real" or the "imag" part of a complex field, or with None for a real field."""

    def own(side: Any) -> GivenSide:
        is_complex = side.is_complex() if isinstance(side, torch.Tensor) else isinstance(side, complex)
        if is_complex and part is None:
            raise TypeError(f"{name} is real, but its boundary has a complex value.")
        if is_complex:
            return getattr(side, str(part))
        return 0.0 if part == "imag" and not isinstance(side, str) else side

    return tuple((own(low), own(high)) for low, high in boundary)


def _pair(entry: object) -> tuple[GivenSide, GivenSide]:
    if not isinstance(entry, list | tuple):
        return _side(entry), _side(entry)
    if len(entry) != 2:
        raise ValueError(f"boundary entry {entry!r} must be one value or a (low, high) pair.")
    return _side(entry[0]), _side(entry[1])


def _side(side: object) -> GivenSide:
    if isinstance(side, numbers.Complex):
        return float(side) if isinstance(side, numbers.Real) else complex(side)
    if isinstance(side, str) and side in _WORDS:
        return _WORDS[side]
    if isinstance(side, torch.Tensor | np.ndarray):
        return side if isinstance(side, torch.Tensor) else torch.tensor(side.copy())
    raise ValueError(f'boundary {side!r} must be a number, a tensor, "periodic", "replicate" or "reflect".')


def without_tensors(
    program: Program,
    scalars: list[Scalar],
    fields: Sequence[torch.Tensor],
    given: Sequence[GivenBoundary],
    shape: Sequence[int],
) -> tuple[Program, list[Scalar], list[torch.Tensor], list[Boundary]]:
    """A field of zeros, whose boundary numbers the sides, tells a read which side it has crossed."""
    fields, tracer = list(fields), Tracer()
    boundaries = [_mapped(boundary, {}) for boundary in given]

    def added(field: torch.Tensor, boundary: Boundary) -> int:
        fields.append(field)
        boundaries.append(boundary)
        return len(fields) - 1

    marks: dict[int, int] = {}
    faces: dict[tuple[int, int, int], int] = {}
    values = [
        {
            (axis, end): x
            for axis, pair in enumerate(b)
            for end, x in enumerate(pair)
            if isinstance(x, torch.Tensor)
        }
        for b in given
    ]
    if not any(values):
        return program, scalars, fields, boundaries

    def load(field: int, offset: Offset) -> Symbol:
        symbol, codes = (
            tracer.load(field, offset),
            {side: code + 1.0 for code, side in enumerate(values[field])},
        )
        for (axis, end), x in values[field].items():
            if offset[axis] * (end or -1) <= 0:
                continue
            if field not in marks:
                zeros = torch.zeros_like(fields[field].detach())
                marks[field] = added(zeros, _mapped(given[field], codes, numbers_as=0.0))
            if x.numel() > 1 and (field, axis, end) not in faces:
                face = _face(x, shape, axis - len(offset))
                faces[field, axis, end] = added(face, _mapped(given[field], {}, "replicate", "replicate"))
            value = tracer.load(faces[field, axis, end], offset) if x.numel() > 1 else x
            symbol = tracer.apply(
                "where", tracer.load(marks[field], offset) == codes[axis, end], value, symbol
            )
        return symbol

    symbols = tracer.replayed(program, load, scalars.__getitem__)
    return *tracer.finish([symbols[output] for output in program.outputs]), fields, boundaries


def _face(values: torch.Tensor, shape: Sequence[int], dim: int) -> torch.Tensor:
    """With a dimension of size 1 for the axis that it closes."""
    face = (*shape[:dim], *shape[len(shape) + dim + 1 :])
    if values.ndim > len(face) or any(
        own not in (1, size) for own, size in zip(values.shape[::-1], face[::-1])
    ):
        raise ValueError(
            f"A boundary has values of shape {tuple(values.shape)}, but its side has shape {face}."
        )
    return values.expand(face).unsqueeze(dim)


def _mapped(
    given: GivenBoundary,
    tensors: Mapping[tuple[int, int], Side],
    tensors_as: Side = 0.0,
    numbers_as: Side | None = None,
) -> Boundary:
    def own(axis: int, end: int) -> Any:
        side = given[axis][end]
        if isinstance(side, torch.Tensor):
            return tensors.get((axis, end), tensors_as)
        return side if isinstance(side, str) or numbers_as is None else numbers_as

    return tuple((own(axis, 0), own(axis, 1)) for axis in range(len(given)))
