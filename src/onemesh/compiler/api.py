"""`om.compile`, for functions and for modules."""

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

from torch import nn

from onemesh.compiler.dynamo import captured
from onemesh.torch_compat import internals

F = TypeVar("F", bound=Callable[..., object])


def compile(fn: F) -> F:
    """A function or module that gives the same results as `fn`, run as whole graphs.

    What cannot be captured runs op by op, and `profile().not_captured` names it.
    """
    if isinstance(fn, CompiledModule):
        return fn
    if isinstance(fn, nn.Module):
        return CompiledModule(fn)  # type: ignore[return-value]
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"compile takes a function or a torch.nn.Module, not {fn!r}.")
    return functools.wraps(fn)(captured(fn))  # type: ignore[return-value]


class CompiledModule(nn.Module):
    """Shares all its state with the module, so names, modes and hooks are the same. Only a call differs."""

    __slots__ = ("_call", "_module")

    def __init__(self, module: nn.Module) -> None:
        for name, value in (("__dict__", module.__dict__), ("_module", module), ("_call", captured(module))):
            object.__setattr__(self, name, value)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[type["CompiledModule"], tuple[nn.Module]]:
        return CompiledModule, (self._module,)

    def __repr__(self) -> str:
        return f"compiled {self._module!r}"


def _delegate(name: str) -> None:
    """The module's class may have its own version of this method."""

    def method(self: CompiledModule, *args: object, **kwargs: object) -> object:
        result = getattr(self._module, name)(*args, **kwargs)
        return self if result is self._module else result

    setattr(CompiledModule, name, method)


for _name in internals.OVERRIDABLE_MODULE_METHODS:
    _delegate(_name)
