"""Turns one call of a user's stencil into a Scheme, its fields and its scalars."""

import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, SupportsIndex

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onemesh.science.expressions.program import COMPARISONS
from onemesh.science.expressions.tracing import CannotCompile, Keywords, Scalar, Symbol, Tracer
from onemesh.science.stencil.scheme import Boundary, Scheme, Side
from onemesh.tensors.tensor import Tensor

# A plain tensor this small along every axis may be a table of weights that happens to have the grid's shape.
_LARGEST_TABLE = 9
_WORDS = {"periodic": "periodic", "circular": "periodic", "replicate": "replicate", "reflect": "reflect"}


class Field:
    """What a stencil sees of a tensor: the cells around the one being computed, by offset."""

    def __init__(self, tracer: Tracer, index: int, name: str, tensor: torch.Tensor) -> None:
        self.shape, self.ndim, self.dtype = tensor.shape, tensor.ndim, tensor.dtype
        self._tracer, self._index, self._name = tracer, index, name

    def __getitem__(self, given: SupportsIndex | tuple[SupportsIndex, ...] | list[int]) -> Symbol:
        try:
            offset = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,)))
        except CannotCompile:
            raise
        except TypeError:
            message = f"cannot compile {self._name}[{given!r}]: offsets must be integers."
            raise CannotCompile(message) from None
        if len(offset) != self.ndim:
            raise CannotCompile(f"{self._name}{list(offset)} needs {self.ndim} offset(s), one for each axis.")
        symbol = self._tracer.load(self._index, offset)
        return self._tracer.apply("ne", symbol, 0) if self.dtype == torch.bool else symbol

    def __repr__(self) -> str:
        return f"the whole field {self._name}"

    def __setitem__(self, offset: object, value: object) -> NoReturn:
        raise CannotCompile(f"cannot compile a write to {self._name}: return the new value instead.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(name)

    @classmethod
    def __torch_function__(cls, func: Callable[..., object], *_: object, **__: object) -> NoReturn:
        raise CannotCompile(f"cannot compile `{func.__name__}` on a whole field: index it by offset.")

    def _refuse(self, what: str, *_: object) -> NoReturn:
        raise CannotCompile(
            f"cannot compile `{what}` on {self}: index it, as in {self._name}{[0] * self.ndim}."
        )


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Field, f"__r{_name}__", functools.partialmethod(Field._refuse, _name))
for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs", *COMPARISONS, "iter", "bool"):
    setattr(Field, f"__{_name}__", functools.partialmethod(Field._refuse, _name))


class _NoStrayFields(TorchFunctionMode):
    """Refuses `k[0, 0]` for a grid `k` that is no argument: it would mean one corner, in every cell."""

    def __init__(self, shape: torch.Size) -> None:
        self._shape = shape

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Keywords = None
    ) -> object:
        indexed = args[0] if getattr(func, "__name__", None) == "__getitem__" else None
        is_grid = isinstance(indexed, torch.Tensor) and indexed.shape == self._shape
        if is_grid and (isinstance(indexed, Tensor) or max(self._shape) > _LARGEST_TABLE):
            raise CannotCompile(
                f"cannot compile an index into a tensor of the grid's shape, {tuple(self._shape)}, that is "
                "not a field: pass it as an argument of its own."
            )
        return func(*args, **(kwargs or {}))


class Traced(NamedTuple):
    scheme: Scheme
    fields: list[torch.Tensor]
    scalars: list[Scalar]
    returns_tuple: bool
    # The fields that the caller gave. Further ones only stand where extra outputs go.
    num_given: int


def trace(function: Callable[..., object], arguments: inspect.BoundArguments, boundary: object) -> Traced:
    tracer = Tracer()
    fields: list[torch.Tensor] = []
    names: list[str] = []

    def symbolic(name: str, value: object) -> object:
        if isinstance(value, Field):
            raise CannotCompile("cannot compile one stencil inside another: call a plain function there.")
        if isinstance(value, np.ndarray) and value.ndim:
            value = torch.tensor(np.ascontiguousarray(value))
        if not isinstance(value, torch.Tensor) or not value.ndim:
            return value
        if fields and value.shape != fields[0].shape:
            if value.numel() == 1:
                return value
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but {names[0]} has {tuple(fields[0].shape)}: "
                "the fields of a stencil must have one shape."
            )
        fields.append(value)
        names.append(name)
        return Field(tracer, len(fields) - 1, name, value)

    for name, value in arguments.arguments.items():
        kind = arguments.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            arguments.arguments[name] = tuple(symbolic(name, each) for each in value)
        elif kind is inspect.Parameter.VAR_KEYWORD:
            arguments.arguments[name] = {key: symbolic(key, each) for key, each in value.items()}
        else:
            arguments.arguments[name] = symbolic(name, value)
    dtype = _checked_dtype(fields, names)
    if isinstance(boundary, Mapping) and (unknown := set(boundary) - set(names)):
        raise ValueError(f"boundary names {sorted(unknown)}, but the stencil's fields are {names}.")

    with _NoStrayFields(fields[0].shape):
        result = function(*arguments.args, **arguments.kwargs)
    results = list(result) if isinstance(result, tuple | list) else [result]
    if result is None or not results:
        raise CannotCompile("a stencil must return the new value of a cell, or a tuple of them.")
    program, scalars = tracer.finish(results)

    shape, extra = tuple(fields[0].shape), max(len(results) - len(fields), 0)
    boundaries = [_boundary_of(boundary, name, len(shape)) for name in names]
    scheme = _shared(Scheme(program, shape, dtype, (*boundaries, *boundaries[:1] * extra)))
    _check_mirrors(scheme, names)
    stand_ins = [fields[0].detach() for _ in range(extra)]
    return Traced(scheme, fields + stand_ins, scalars, isinstance(result, tuple | list), len(fields))


@functools.lru_cache(maxsize=256)
def _shared(scheme: Scheme) -> Scheme:
    """The first scheme that was equal to this one, with all that has been worked out about it."""
    return scheme


def _checked_dtype(fields: list[torch.Tensor], names: list[str]) -> torch.dtype:
    if not fields:
        raise TypeError("A stencil needs at least one tensor of 1 to 3 dimensions among its arguments.")
    if fields[0].ndim > 3:
        raise ValueError(f"{names[0]} has {fields[0].ndim} dimensions, but a stencil takes 1 to 3.")
    dtype = functools.reduce(torch.promote_types, (field.dtype for field in fields))
    if dtype not in (torch.float32, torch.float64):
        given = ", ".join(f"{name} is {field.dtype}" for name, field in zip(names, fields))
        raise TypeError(f"Stencils compute in float32 or float64, but {given}: convert with .float().")
    return dtype


def _check_mirrors(scheme: Scheme, names: list[str]) -> None:
    for field, reach in scheme.reaches.items():
        for axis, size in enumerate(scheme.shape):
            for distance, side in zip(reach[axis], scheme.boundaries[field][axis]):
                if side == "reflect" and distance >= size > 0:
                    raise ValueError(
                        f'"reflect" needs more cells than the stencil reaches, but {names[field]} is read '
                        f"{distance} away along axis {axis}, which has {size}."
                    )


def _boundary_of(given: object, name: str, ndim: int) -> Boundary:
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


def _pair(entry: object) -> tuple[Side, Side]:
    if not isinstance(entry, list | tuple):
        return _side(entry), _side(entry)
    if len(entry) != 2:
        raise ValueError(f"boundary entry {entry!r} must be one value or a (low, high) pair.")
    return _side(entry[0]), _side(entry[1])


def _side(side: object) -> Side:
    if isinstance(side, numbers.Real):
        return float(side)
    if isinstance(side, str) and side in _WORDS:
        return _WORDS[side]
    raise ValueError(f'boundary {side!r} must be a number, "periodic", "replicate" or "reflect".')
