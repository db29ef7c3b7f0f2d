"""Turns one call of a user's stencil into a Scheme, its fields and its scalars."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onemesh.nested import leaves
from onemesh.science.expressions.complex import Pair, is_complex, pair_of
from onemesh.science.expressions.program import COMPARISONS, CannotCompile
from onemesh.science.expressions.tracing import Keywords, Scalar, Symbol, Tracer
from onemesh.science.stencil.boundaries import boundary_of, part_of, without_tensors
from onemesh.science.stencil.scheme import Scheme
from onemesh.tensors.tensor import Tensor

# A plain tensor this small along every axis may be a table of weights that happens to have the grid's shape.
_LARGEST_TABLE = 9


class Field:
    """What a stencil sees of a tensor: the cells around the one being computed, by offset.

    Offsets are for the last dimensions. A complex tensor is two fields of the program, from `index` on.
    """

    def __init__(self, tracer: Tracer, index: int, name: str, tensor: torch.Tensor, most: int) -> None:
        self.shape, self.ndim, self.dtype = tensor.shape, tensor.ndim, tensor.dtype
        self._tracer, self._index, self._name, self._most = tracer, index, name, most
        self._count: int | None = None

    def __getitem__(self, given: Any) -> Any:
        entries = list(given) if isinstance(given, tuple | list) else [given]
        is_open = bool(entries) and entries[0] is ...
        try:
            offset = tuple(map(operator.index, entries[is_open:]))
        except CannotCompile:
            raise
        except TypeError:
            message = f"cannot compile {self._name}[{given!r}]: offsets must be integers."
            raise CannotCompile(message) from None
        # One offset alone would read like a row or a component of a field that has more dimensions.
        is_unclear = not is_open and (
            len(offset) < min(self.ndim, 2) or self._count not in (None, len(offset))
        )
        if is_unclear or not 0 < len(offset) <= min(self._most, 3):
            raise CannotCompile(
                f"{self._name}{list(offset)} needs {self._count or min(self.ndim, 3)} offset(s), one for each axis. "
                f"Dimensions before the axes are written as in {self._name}[..., 0]."
            )
        self._count = self._count if is_open else len(offset)
        symbol = self._tracer.load(self._index, offset)
        if self.dtype.is_complex:
            return Pair(symbol, self._tracer.load(self._index + 1, offset))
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
    fields: list[torch.Tensor]  # real, and of one shape
    scalars: list[Scalar]
    returns_tuple: bool
    are_complex: list[bool]  # the function's results

    def results(self, outputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        parts = iter(outputs)
        return tuple(
            torch.complex(next(parts), next(parts)) if both else next(parts) for both in self.are_complex
        )


def trace(
    function: Callable[..., object],
    arguments: inspect.BoundArguments,
    boundary: object,
    feeds_back: bool = False,
) -> Traced:
    """With `feeds_back`, the results must be fit to take the places of the first fields."""
    tracer = Tracer()
    given, names, late, shape = _with_fields(arguments, tracer)
    dtype = _checked_dtype(given, names)
    if isinstance(boundary, Mapping) and (unknown := set(boundary) - set(names)):
        raise ValueError(f"boundary names {sorted(unknown)}, but the stencil's fields are {names}.")
    with _NoStrayFields(torch.Size(shape)):
        result = function(*arguments.args, **arguments.kwargs)
    results: list[Any] = list(result) if isinstance(result, tuple | list) else [result]
    if result is None or not results:
        raise CannotCompile("a stencil must return the new value of a cell, or a tuple of them.")
    if feeds_back:
        results = _fed_back(getattr(function, "__name__", "stencil"), results, given, names, late, tracer)
    pairs = [pair_of(x, tracer) if is_complex(x) else x for x in results]
    program, scalars = tracer.finish([y for x in pairs for y in ((x.real, x.imag) if is_complex(x) else [x])])

    counts = {len(node.offset) for node in program.nodes if node.op == "load"}
    ndim = max(counts, default=min(len(shape), 3))
    if len(counts) > 1:
        loads = (n._replace(offset=(0, 0, *n.offset)[-ndim:]) if n.op == "load" else n for n in program.nodes)
        program = program._replace(nodes=tuple(loads))
    parts = [
        (name, getattr(x.resolve_conj(), part).contiguous() if part else x, part)
        for name, x in zip(names, given)
        for part in (("real", "imag") if x.is_complex() else (None,))
    ]
    sides = [part_of(boundary_of(boundary, name, ndim), part, name) for name, _, part in parts]
    fields = [_broadcast(x, shape) for _, x, _ in parts]
    program, scalars, fields, boundaries = without_tensors(program, scalars, fields, sides, shape)
    fields = [_broadcast(x, shape) for x in fields]
    # Each output stands where a field does.
    extra = max(len(program.outputs) - len(fields), 0)
    scheme = _shared(Scheme(program, shape[-ndim:], dtype, (*boundaries, *boundaries[:1] * extra)))
    _check_mirrors(scheme, [name for name, *_ in parts])
    fields += [fields[0].detach() for _ in range(extra)]
    return Traced(scheme, fields, scalars, isinstance(result, tuple | list), list(map(is_complex, results)))


def _with_fields(
    arguments: inspect.BoundArguments, tracer: Tracer
) -> tuple[list[torch.Tensor], list[str], int, tuple[int, ...]]:
    """Puts `Field`s among the arguments.

    Gives their tensors and names, how many come before the first argument that is none, and the shape of all.
    """
    tensors = [
        x for x in leaves(*arguments.args, arguments.kwargs) if isinstance(x, torch.Tensor | np.ndarray)
    ]
    most, shape = max((x.ndim for x in tensors), default=0), tuple[int, ...]()
    fields: list[torch.Tensor] = []
    names: list[str] = []
    others: list[int] = []

    def symbolic(name: str, value: object) -> object:
        nonlocal shape
        if isinstance(value, Field):
            raise CannotCompile("cannot compile one stencil inside another: call a plain function there.")
        if isinstance(value, np.ndarray) and value.ndim:
            value = torch.tensor(np.ascontiguousarray(value))
        if (
            not isinstance(value, torch.Tensor)
            or not value.ndim
            or (fields and value.numel() == 1 and value.shape != fields[0].shape)
        ):
            others.append(len(fields))
            return value
        try:
            shape = shape if value.shape == shape else np.broadcast_shapes(shape, value.shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but {names[0]} has {tuple(fields[0].shape)}: "
                "the fields of a stencil must have one shape, or broadcast to one."
            ) from None
        index = sum(1 + field.is_complex() for field in fields)
        fields.append(value)
        names.append(name)
        return Field(tracer, index, name, value, most)

    for name, value in arguments.arguments.items():
        kind = arguments.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            arguments.arguments[name] = tuple(symbolic(name, each) for each in value)
        elif kind is inspect.Parameter.VAR_KEYWORD:
            arguments.arguments[name] = {key: symbolic(key, each) for key, each in value.items()}
        else:
            arguments.arguments[name] = symbolic(name, value)
    return fields, names, min(others, default=len(fields)), shape


def _fed_back(
    name: str, results: list[Any], fields: list[torch.Tensor], names: list[str], late: int, tracer: Tracer
) -> list[Any]:
    if len(results) > len(fields):
        raise ValueError(
            f"{name} returns {len(results)} values but takes {len(fields)} field(s), so its results cannot feed "
            "its next step."
        )
    for place, (result, field) in enumerate(zip(results, fields)):
        if place >= late and not isinstance(result, Symbol | Pair):
            raise ValueError(
                f"Result {place} of {name} is one number, but would become the field {names[place]}: only fields "
                "advance. To advance a time as well, call the stencil in om.scan."
            )
        if is_complex(result) and not field.is_complex():
            raise TypeError(f"Result {place} of {name} is complex, but feeds {names[place]}, which is real.")
    return [pair_of(x, tracer) if field.is_complex() else x for x, field in zip(results, fields)]


def _broadcast(x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return x if x.shape == shape else x.expand(shape)


@functools.lru_cache(maxsize=256)
def _shared(scheme: Scheme) -> Scheme:
    """The first scheme that was equal to this one, with all that has been worked out about it."""
    return scheme


def _checked_dtype(fields: list[torch.Tensor], names: list[str]) -> torch.dtype:
    if not fields:
        raise TypeError("A stencil needs at least one tensor with a dimension among its arguments.")
    dtype = functools.reduce(torch.promote_types, (field.dtype for field in fields)).to_real()
    if dtype not in (torch.float32, torch.float64):
        given = ", ".join(f"{name} is {field.dtype}" for name, field in zip(names, fields))
        raise TypeError(f"Stencils compute in float32 or float64, but {given}: convert with .float().")
    return dtype


def _check_mirrors(scheme: Scheme, names: list[str]) -> None:
    for field, name in enumerate(names):
        reach = scheme.reaches.get(field, ((0, 0),) * scheme.ndim)
        for axis, size in enumerate(scheme.shape):
            for distance, side in zip(reach[axis], scheme.boundaries[field][axis]):
                if side == "reflect" and distance >= size > 0:
                    raise ValueError(
                        f'"reflect" needs more cells than the stencil reaches, but {name} is read '
                        f"{distance} away along axis {axis}, which has {size}."
                    )
