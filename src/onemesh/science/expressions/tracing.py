"""Runs a user's pointwise function on symbols, to record it as a Program.

Only fields are symbols. Numbers stay numbers, so `if`, `range` and `math` work on them, and each one that
meets a symbol becomes a scalar of the program: a new value needs no new kernel.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import torch

from onemesh.nested import leaves
from onemesh.science.expressions import complex as pairs
from onemesh.science.expressions.program import (
    BINARY,
    COMPARISONS,
    LOGICAL,
    UNARY,
    CannotCompile,
    Node,
    Offset,
    Program,
)

Scalar = float | torch.Tensor
Expression: TypeAlias = "Symbol | Scalar"
Keywords = Mapping[str, object] | None  # as `__torch_function__` gets them


@dataclass(frozen=True)
class Given:
    """Stands for a scalar whose value comes later."""

    index: int


class Tracer:
    """Records the nodes of one program, each distinct node once."""

    def __init__(self, looks_up: bool = False) -> None:
        """If it `looks_up`, a tensor may be indexed by loads."""
        self._looks_up = looks_up
        self.tables: list[torch.Tensor] = []
        # Each such load's offset, with the size that it must be below.
        self.indices: set[tuple[int, int]] = set()
        self._nodes: list[Node] = []
        self._places: dict[Node, int] = {}
        self._scalars: list[Scalar] = []
        self._scalar_places: dict[Hashable, int] = {}

    def load(self, field: int, offset: Offset = ()) -> "Symbol":
        return self._record(Node("load", (), field, offset))

    def apply(self, op: str, *operands: Expression) -> "Symbol":
        truths = len(operands) if op in LOGICAL else int(op == "where")
        symbols = [self._truth(x) if at < truths else self.number(x) for at, x in enumerate(operands)]
        return self._record(Node(op, tuple(symbol.at for symbol in symbols)))

    def number(self, value: object) -> "Symbol":
        if not isinstance(value, Symbol):
            return self._scalar(value)
        if value.tracer is not self:
            raise CannotCompile("a value was kept from an earlier call: compute it from the arguments.")
        return self._record(Node("number", (value.at,))) if value.is_truth else value

    def lookup(self, table: torch.Tensor, index: object) -> "Symbol | _Rows":
        indices = index if isinstance(index, tuple) else (index,)
        if not self._looks_up or table.is_complex() or len(indices) > table.ndim:
            raise CannotCompile(
                f"cannot compile a field's value as an index into a tensor of shape {tuple(table.shape)}."
            )
        if len(indices) < table.ndim:
            return _Rows(self, table, indices)
        if not any(known is table for known in self.tables):
            self.tables.append(table)
        before = itertools.takewhile(lambda known: known is not table, self.tables)
        place: Any = sum(known.numel() for known in before)
        for dim, (at, size) in enumerate(zip(indices, table.shape)):
            if isinstance(at, Symbol) and self.node(at).op == "load" and self.node(at).offset:
                self.indices.add((self.node(at).offset[0], size))
            elif not isinstance(at, int):
                raise CannotCompile(
                    "a table's index must be an integer, or a field as it is, such as a.kind."
                )
            place = place + (range(size)[at] if isinstance(at, int) else at) * math.prod(
                table.shape[dim + 1 :]
            )
        return self.apply("entry", place)

    def entries(self) -> list[float]:
        return [entry for table in self.tables for entry in table.flatten().tolist()]

    def node(self, symbol: "Symbol") -> Node:
        return self._nodes[symbol.at]

    def replayed(
        self, program: Program, load: Callable[[int, Offset], "Symbol"], scalar: Callable[[int], object]
    ) -> list["Symbol"]:
        """Records a program again, with other loads and scalars. Gives a symbol for each of its nodes."""
        symbols: list[Symbol] = []
        for op, operands, index, offset in program.nodes:
            if op in ("load", "scalar"):
                symbols.append(load(index, offset) if op == "load" else self.number(scalar(index)))
            else:
                symbols.append(self._record(Node(op, tuple(symbols[operand].at for operand in operands))))
        return symbols

    def finish(self, results: Sequence[object]) -> tuple[Program, list[Scalar]]:
        """The program for `results`, without what they do not use, and the values of its scalars."""
        outputs = [self.number(result).at for result in results]
        recorded, live = self._nodes, set(outputs)
        for at in reversed(range(len(recorded))):
            if at in live:
                live.update(recorded[at].operands)
        places = {at: place for place, at in enumerate(sorted(live))}
        nodes: list[Node] = []
        scalars: list[Scalar] = []
        for op, operands, index, offset in (recorded[at] for at in places):
            if op == "scalar":
                scalars.append(self._scalars[index])
                index = len(scalars) - 1
            nodes.append(Node(op, tuple(places[operand] for operand in operands), index, offset))
        return Program(tuple(nodes), tuple(places[output] for output in outputs)), scalars

    def _record(self, node: Node) -> "Symbol":
        if (at := self._places.setdefault(node, len(self._nodes))) == len(self._nodes):
            self._nodes.append(node)
        return Symbol(self, at, node.is_truth)

    def _truth(self, value: Expression) -> "Symbol":
        if isinstance(value, Symbol) and value.is_truth and value.tracer is self:
            return value
        return self.apply("ne", value, 0)

    def _scalar(self, value: object) -> "Symbol":
        key: Hashable
        if isinstance(value, Given):
            key = value
        elif isinstance(value, torch.Tensor):
            if value.numel() != 1 or value.is_complex():
                raise CannotCompile(
                    f"a {value.dtype} tensor of shape {tuple(value.shape)} is used as one real number: "
                    "pass a field as an argument, and index it."
                )
            key = id(value)
        elif isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and not value.ndim):
            value = float(value)
            key = value.hex()
        else:
            raise CannotCompile(f"cannot compile arithmetic on {value!r}: it is not a real number.")
        if key not in self._scalar_places:
            self._scalar_places[key] = len(self._scalars)
            self._scalars.append(value)  # type: ignore[arg-type]
        return self._record(Node("scalar", (), self._scalar_places[key]))


class Symbol:
    """One cell's value. It takes Python's operators, and pointwise functions and methods of torch."""

    __slots__ = ("at", "is_truth", "tracer")

    def __init__(self, tracer: Tracer, at: int, is_truth: bool) -> None:
        self.tracer, self.at, self.is_truth = tracer, at, is_truth

    if TYPE_CHECKING:  # The operators are set at the end of this file.

        def __add__(self, other: Expression) -> "Symbol": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __add__

    @classmethod
    def __torch_function__(
        cls, func: object, types: object, args: Sequence[object] = (), kwargs: Keywords = None
    ) -> "Symbol":
        if (name := getattr(func, "__name__", str(func))) == "__getitem__":
            return next(x for x in leaves(args) if isinstance(x, Symbol)).tracer.lookup(*args)  # type: ignore[arg-type, return-value]
        return call(name, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> "Symbol":
        return call(ufunc.__name__, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("real", "imag"):
            return self if name == "real" else self.tracer.number(0)  # type: ignore[return-value]
        if name == "where":
            return lambda condition, other: self.tracer.apply("where", condition, self, other)
        _function(name)
        return lambda *args, **kwargs: call(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise CannotCompile(
            "cannot compile `if`, `and`, `or`, `min` or `max` on a field's value, which differs from place "
            "to place: use torch.where, &, |, torch.minimum or torch.maximum."
        )

    def __float__(self) -> NoReturn:
        raise CannotCompile("cannot compile `float` or `math` on a field's value: use torch's functions.")

    def __getitem__(self, index: object) -> NoReturn:
        raise CannotCompile(
            "cannot compile an offset into a computed value, which is that of one cell: index the fields themselves."
        )

    def __index__(self) -> NoReturn:
        raise CannotCompile(
            "cannot compile a field's value as an integer. As an index, it needs a torch tensor."
        )


class _Rows:
    """A table with some of its indices, as in `table[a.kind]` before `[b.kind]`."""

    def __init__(self, tracer: Tracer, table: torch.Tensor, indices: tuple[object, ...]) -> None:
        self._tracer, self._table, self._indices = tracer, table, indices

    def __getitem__(self, index: object) -> "Symbol | _Rows":
        return self._tracer.lookup(
            self._table, (*self._indices, *(index if isinstance(index, tuple) else (index,)))
        )


def call(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Symbol:
    """Record the torch function `name`."""
    if any(map(pairs.is_complex, args)):
        return pairs.call(_ALIASES.get(name, name), args, kwargs)
    function = _function(name)
    tracer = next(x.tracer for x in (*args, *kwargs.values()) if isinstance(x, Symbol))
    try:
        return function(tracer, *args, **kwargs)
    except CannotCompile:
        raise
    except TypeError:
        given = ", ".join([f"{len(args)} argument(s)", *(f"{key}=" for key in kwargs)])
        raise CannotCompile(f"cannot compile `{name}` with {given}.") from None


def _function(name: str) -> Callable[..., Symbol]:
    if function := _FUNCTIONS.get(_ALIASES.get(name, name)):
        return function
    raise CannotCompile(f"cannot compile `{name}`: only arithmetic and pointwise functions have kernels.")


def _is_truth(value: object) -> bool:
    return isinstance(value, Symbol) and value.is_truth


def _is_integer(value: object, integer: int) -> bool:
    return type(value) is int and value == integer


def _add(t: Tracer, x: Expression, other: Expression, *, alpha: Expression = 1) -> Symbol:
    if _is_integer(x, 0) and _is_integer(alpha, 1):  # Python's `sum` starts so.
        return t.number(other)
    if not _is_integer(alpha, 1):
        other = alpha * other
    return t.apply("or" if _is_truth(x) and _is_truth(other) else "add", x, other)


def _sub(t: Tracer, x: Expression, other: Expression, *, alpha: Expression = 1) -> Symbol:
    return t.apply("sub", x, other if _is_integer(alpha, 1) else alpha * other)


def _div(t: Tracer, x: Expression, other: Expression) -> Symbol:
    # A power of two has an exact reciprocal, and multiplying is several times quicker.
    if isinstance(other, int | float) and 1e-30 < abs(other) < 1e30 and abs(math.frexp(other)[0]) == 0.5:
        return t.apply("mul", x, 1 / other)
    return t.apply("div", x, other)


def _pow(t: Tracer, x: Expression, exponent: Expression) -> Symbol:
    if not isinstance(exponent, int | float) or abs(exponent) not in (0.5, *range(1, 9)):
        return t.apply("pow", x, exponent)
    if exponent < 0:
        return t.apply("div", 1, _pow(t, x, -exponent))
    if exponent <= 1:
        return t.apply("sqrt", x) if exponent < 1 else t.number(x)
    if exponent % 2:
        return t.apply("mul", _pow(t, x, exponent - 1), x)
    half = _pow(t, x, exponent // 2)
    return t.apply("mul", half, half)


def _clamp(t: Tracer, x: Symbol, min: "Expression | None" = None, max: "Expression | None" = None) -> Symbol:
    # Not by `maximum`, which halves the gradient at a tie. A bound that is NaN gives NaN, as in torch.
    for bound, beyond in ((min, "lt"), (max, "gt")):
        if bound is not None:
            replace = t.apply(beyond, x, bound)
            if not isinstance(bound, int | float) or math.isnan(bound):
                replace = t.apply("or", replace, t.apply("ne", bound, bound))
            x = t.apply("where", replace, bound, x)
    return x


def _remainder(t: Tracer, x: Expression, other: Expression) -> Symbol:
    rest = t.apply("fmod", x, other)
    signs_differ = t.apply("xor", t.apply("lt", rest, 0), t.apply("lt", other, 0))
    return t.apply("where", t.apply("and", rest, signs_differ), rest + other, rest)


def _floor_divide(t: Tracer, x: Expression, other: Expression) -> Symbol:
    # The quotient alone may round up to an integer that the remainder does not allow: 1 // 0.1 is 9.
    whole = t.apply("round", (x - _remainder(t, x, other)) / other)
    return t.apply("where", t.apply("eq", other, 0), t.apply("div", x, other), whole)


def _unless_nan(beats: str) -> Callable[..., Symbol]:
    def choose(t: Tracer, x: Expression, other: Expression) -> Symbol:
        keeps_x = t.apply("or", t.apply(beats, x, other), t.apply("ne", other, other))
        return t.apply("where", keeps_x, x, other)

    return choose


def _to(t: Tracer, x: Symbol, dtype: torch.dtype) -> Symbol:
    if dtype not in (torch.bool, torch.float32, torch.float64):
        raise CannotCompile(f"cannot compile a conversion to {dtype}.")
    return t.apply("ne", x, 0) if dtype == torch.bool else t.number(x)


def _unary(op: str) -> Callable[..., Symbol]:
    return lambda t, input: t.apply(op, input)


def _binary(op: str) -> Callable[..., Symbol]:
    return lambda t, input, other: t.apply(op, input, other)


_FUNCTIONS: dict[str, Callable[..., Symbol]] = {
    **{op: _unary(op) for op in (*UNARY, "neg", "abs", "sign", "round", "sigmoid", "detach", "not")},
    **{op: _binary(op) for op in (*BINARY, *COMPARISONS, "minimum", "maximum", "and", "or", "xor")},
    **{"add": _add, "sub": _sub, "div": _div, "pow": _pow, "remainder": _remainder},
    **{"floor_divide": _floor_divide, "clamp": _clamp, "to": _to},
    "mul": lambda t, x, other: t.apply("and" if _is_truth(x) and _is_truth(other) else "mul", x, other),
    "where": lambda t, condition, input, other: t.apply("where", condition, input, other),
    "clamp_min": lambda t, x, min: _clamp(t, x, min),
    "clamp_max": lambda t, x, max: _clamp(t, x, None, max),
    "relu": lambda t, x, inplace=False: t.apply("where", x <= 0, 0, x),
    "leaky_relu": lambda t, x, negative_slope=0.01, inplace=False: t.apply(
        "where", x > 0, x, x * negative_slope
    ),
    "silu": lambda t, x, inplace=False: x * t.apply("sigmoid", x),
    "softplus": lambda t, x: t.apply("where", x > 20, x, _clamp(t, x, None, 20).exp().log1p()),
    "heaviside": lambda t, x, values: t.apply("where", x == 0, values, x > 0),
    "lerp": lambda t, x, end, weight: x + weight * (end - x),
    "addcmul": lambda t, x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2,
    "addcdiv": lambda t, x, tensor1, tensor2, value=1: x + value * tensor1 / tensor2,
    "frac": lambda t, x: x - x.trunc(),
    "fmin": _unless_nan("le"),
    "fmax": _unless_nan("ge"),
    "square": lambda t, x: _pow(t, x, 2),
    "rsqrt": lambda t, x: _pow(t, x, -0.5),
    "reciprocal": lambda t, x: _pow(t, x, -1),
    "isnan": lambda t, x: x != x,
    "isinf": lambda t, x: abs(x) == math.inf,
    "isfinite": lambda t, x: abs(x) < math.inf,
    "zeros_like": lambda t, x: t.number(0),
    "ones_like": lambda t, x: t.number(1),
    "full_like": lambda t, x, fill_value: t.number(fill_value),
    "complex": lambda t, real, imag: pairs.Pair(t.number(real), t.number(imag)),  # type: ignore[dict-item, return-value]
    "bool": lambda t, x: _to(t, x, torch.bool),
    **dict.fromkeys(("float", "double", "clone", "positive", "conj", "real"), lambda t, x: t.number(x)),
}

_OPERATORS = {"truediv": "div", "mod": "remainder", "floordiv": "floor_divide"}
_OPERATORS |= {op: op for op in ("add", "sub", "mul", "pow", "and", "or", "xor", *COMPARISONS)}
_UNARY_OPERATORS = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "not"}
_ALIASES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "power": "pow"},
    **{"negative": "neg", "absolute": "abs", "sgn": "sign"},
    **{"clip": "clamp", "min": "minimum", "max": "maximum"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{f"arc{name[1:]}": name for name in (*UNARY, "atan2") if name.startswith("a")},
    **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in LOGICAL},
    **{f"__{operator}__": name for operator, name in _OPERATORS.items()},
}


def _method(name: str, reflected: bool = False) -> Callable[..., Symbol]:
    def method(*args: Any) -> Symbol:
        ordered = args[::-1] if reflected else args
        if type(args[-1]) not in (Symbol, float, int) and pairs.is_complex(args[-1]):
            return pairs.call(name, ordered, {})
        return _function(name)(args[0].tracer, *ordered)

    return method


for _operator, _name in (_OPERATORS | _UNARY_OPERATORS).items():
    setattr(Symbol, f"__{_operator}__", _method(_name))
    if _operator in _OPERATORS and _operator not in COMPARISONS:
        setattr(Symbol, f"__r{_operator}__", _method(_name, reflected=True))
