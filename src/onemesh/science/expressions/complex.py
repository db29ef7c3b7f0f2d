"""Complex values, as pairs of real ones, so that kernels and derivatives need to know only real numbers."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from onemesh.science.expressions.program import CannotCompile


class Pair:
    """Both parts are symbols. It takes the operators, and the functions in `_FUNCTIONS`."""

    __array_ufunc__ = None  # so that NumPy's numbers leave their operators to it

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> Any:
        return call(func.__name__.strip("_"), args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: call(name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise CannotCompile("cannot compile `if` on a field's value: use torch.where.")


def is_complex(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return isinstance(value, Pair) or (
        isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)
    )


def pair_of(value: Any, tracer: Any) -> Pair:
    parts = (value.real, value.imag) if is_complex(value) else (value, 0)
    return Pair(*map(tracer.number, parts))


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, object]) -> Any:
    """One of the arguments is a symbol or a `Pair`. Real ones stay real, which saves work."""
    if name not in _FUNCTIONS or kwargs:
        raise CannotCompile(f"cannot compile `{name}` on a complex value: use its .real, .imag or .abs().")
    symbols = (x.real if isinstance(x, Pair) else x for x in args)
    tracer = next(x.tracer for x in symbols if hasattr(x, "tracer"))
    return _FUNCTIONS[name](tracer, *(pair_of(x, tracer) if is_complex(x) else x for x in args))


def _add(t: Any, a: Any, b: Any) -> Pair:
    if not isinstance(a, Pair):
        a, b = b, a
    return Pair(a.real + b.real, a.imag + b.imag) if isinstance(b, Pair) else Pair(a.real + b, a.imag)


def _mul(t: Any, a: Any, b: Any) -> Pair:
    if not isinstance(a, Pair):
        a, b = b, a
    if not isinstance(b, Pair):
        return Pair(a.real * b, a.imag * b)
    return Pair(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _div(t: Any, a: Any, b: Any) -> Pair:
    if not isinstance(b, Pair):
        return Pair(a.real / b, a.imag / b)
    size = _abs(t, b)  # Its square might overflow.
    return _div(t, _mul(t, a, Pair(b.real / size, -b.imag / size)), size)


def _abs(t: Any, z: Pair) -> Any:
    """Its gradient at 0 is 0, as in torch."""
    is_zero = (z.real == 0) & (z.imag == 0)
    return t.apply("where", is_zero, 0, t.apply("hypot", t.apply("where", is_zero, 1, z.real), z.imag))


def _angle(t: Any, z: Pair) -> Any:
    return t.apply("atan2", z.imag, z.real)


def _exp(t: Any, z: Pair) -> Pair:
    return _mul(t, Pair(z.imag.cos(), z.imag.sin()), z.real.exp())


def _log(t: Any, z: Pair) -> Pair:
    return Pair(_abs(t, z).log(), _angle(t, z))


def _pow(t: Any, z: Any, exponent: Any) -> Pair:
    if isinstance(exponent, int | float) and abs(exponent) in range(1, 9):
        if exponent < 0:
            return _div(t, 1, _pow(t, z, -exponent))
        return z if exponent == 1 else _mul(t, _pow(t, z, exponent - 1), z)
    if isinstance(exponent, Pair):
        return _exp(t, _mul(t, _log(t, pair_of(z, t)), exponent))
    angle = _angle(t, z) * exponent
    return _mul(t, Pair(angle.cos(), angle.sin()), _abs(t, z) ** exponent)


def _where(t: Any, condition: Any, a: Any, b: Any) -> Pair:
    a, b = pair_of(a, t), pair_of(b, t)
    return Pair(t.apply("where", condition, a.real, b.real), t.apply("where", condition, a.imag, b.imag))


def _equal(t: Any, a: Any, b: Any) -> Any:
    a, b = pair_of(a, t), pair_of(b, t)
    return (a.real == b.real) & (a.imag == b.imag)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"add": _add, "mul": _mul, "div": _div, "pow": _pow, "abs": _abs, "angle": _angle},
    **{"exp": _exp, "log": _log, "where": _where, "eq": _equal},
    "ne": lambda t, a, b: ~_equal(t, a, b),
    "sub": lambda t, a, b: _add(t, a, -b),
    "neg": lambda t, z: Pair(-z.real, -z.imag),
    "conj": lambda t, z: Pair(z.real, -z.imag),
    "real": lambda t, z: z.real,
    "imag": lambda t, z: z.imag,
    "square": lambda t, z: _mul(t, z, z),
    "sqrt": lambda t, z: _pow(t, z, 0.5),
    "reciprocal": lambda t, z: _div(t, 1, z),
    "sin": lambda t, z: Pair(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    "cos": lambda t, z: Pair(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    "detach": lambda t, z: Pair(z.real.detach(), z.imag.detach()),
}
_FUNCTIONS["truediv"] = _div


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: call(name, args[::-1] if reflected else args, {})


for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Pair, f"__{_name}__", _method(_name))
    setattr(Pair, f"__r{_name}__", _method(_name, reflected=True))
