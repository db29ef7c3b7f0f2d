"""`om.compile`, for functions and for modules."""

import copy
import functools
from collections.abc import Callable
from inspect import ismethod
from types import MethodType
from typing import Any, SupportsIndex, TypeVar

from torch import nn

from onemesh.compiler.dynamo import captured

F = TypeVar("F", bound=Callable[..., object])


def compile(fn: F) -> F:
    """A function or module that gives the same results as `fn`, run as whole graphs.

    What cannot be captured runs op by op, and `profile().not_captured` names it.
    """
    if isinstance(fn, CompiledModule):
        return fn
    if isinstance(fn, nn.Module):
        compiled: F = object.__new__(_compiled_class(type(fn)))  # type: ignore[arg-type]
        state = {"__dict__": fn.__dict__, "_own_module": fn, "_own_call": captured(fn), "_own_forward": None}
        for name, value in state.items():
            object.__setattr__(compiled, name, value)
        return compiled
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"compile takes a function or a torch.nn.Module, not {fn!r}.")
    return functools.wraps(fn)(captured(fn))  # type: ignore[return-value]


@functools.cache
def _compiled_class(kind: type[nn.Module]) -> Any:
    members = {"__slots__": tuple(CompiledModule.__annotations__), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (CompiledModule, kind), members)  # type: ignore[misc]


class CompiledModule:
    """Comes before a module's class among the bases of a subclass, whose objects share all state with an original.

    So names, modes and hooks are the same, and the calls that methods such as `generate` make are compiled.
    """

    __slots__ = ()
    _own_module: nn.Module
    _own_call: Callable[..., object]
    _own_forward: tuple[object, Callable[..., object]] | None  # as it was, and compiled

    def __init_subclass__(cls) -> None:
        """The module's class is not told, since it may keep a register of its subclasses."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """For a method that makes another module of its class."""
        return cls.__bases__[1](*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type[nn.Module]:  # type: ignore[override]
        """Trainers inspect the `forward` of this class, and libraries look it up in their tables."""
        return type(self._own_module)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._own_call(*args, **kwargs)

    @property
    def forward(self) -> Callable[..., object]:
        """The module's present `forward`, compiled, with its signature."""
        own, known = self._own_module.forward, self._own_forward
        if known is None or known[0] != own:
            known = own, MethodType(compile(own.__func__), own.__self__) if ismethod(own) else compile(own)
            object.__setattr__(self, "_own_forward", known)
        return known[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own_module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._own_module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._own_module, name)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Module:
        return compile(copy.deepcopy(self._own_module, memo))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., object], tuple[nn.Module]]:
        return compile, (self._own_module,)

    def __repr__(self) -> str:
        return f"compiled {self._own_module!r}"
