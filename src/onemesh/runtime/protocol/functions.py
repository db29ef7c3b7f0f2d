"""How functions travel to workers: ops by name, and a user's function pickled as it stands now."""

import functools
import io
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from onemesh.runtime.protocol.sites import LIBRARIES
from onemesh.torch_compat import internals

_OPS = (internals.OpOverload, internals.OpOverloadPacket)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> object:
        # pickle would name it through any module that has imported torch.
        if type(thing) is torch.memory_format:
            return pkgutil.resolve_name, (str(thing),)
        # cloudpickle refuses modules that have a class of their own, as `torch.backends.cudnn` has.
        name = thing.__name__ if isinstance(thing, ModuleType) and type(thing) is not ModuleType else None
        if name and sys.modules.get(name) is thing:
            return import_module, (name,)
        return super().reducer_override(thing)


def shipped(payload: object, *functions: object) -> bytes:
    """Pickle `payload`, with the user's own modules that define it or `functions` by value.

    By name, a worker would import such a module afresh, and miss what the user has changed in it since.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    named = {getattr(getattr(f, "func", f), "__module__", None) for f in (payload, *functions)}
    loaded = (sys.modules.get(name) for name in named - {"__main__", *registered} if name)
    modules = [m for m in loaded if (path := getattr(m, "__file__", None)) and not path.startswith(LIBRARIES)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO()).dump(payload)
        return file.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _PlanPickler(_Pickler):
    """A rule's kernel is often a closure over its call. Workers have its module, so it goes without its globals."""

    def reducer_override(self, thing: Any) -> object:
        kind = type(thing)
        if (kind is FunctionType or isinstance(thing, type)) and thing.__module__.startswith("onemesh."):
            if "<" not in thing.__qualname__:
                return NotImplemented
            cells = [cell.cell_contents for cell in thing.__closure__ or ()]
            return _closure, (_marshalled(thing.__code__), thing.__module__, thing.__defaults__, cells)
        if kind.__module__.startswith("onemesh."):
            return NotImplemented
        if kind is torch.Tensor and thing.is_meta:
            return _meta, (tuple(thing.shape), thing.stride(), thing.dtype)
        return (
            (resolve, (name,)) if (name := wire_form(thing)) is not thing else super().reducer_override(thing)
        )


_marshalled, _code = functools.cache(marshal.dumps), functools.cache(marshal.loads)


def _closure(
    code: bytes, module: str, defaults: tuple[object, ...] | None, cells: list[object]
) -> FunctionType:
    return FunctionType(_code(code), vars(import_module(module)), None, defaults, tuple(map(CellType, cells)))


def _meta(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def pickled_plan(plan: object) -> bytes:
    _PlanPickler(file := io.BytesIO()).dump(plan)
    return file.getvalue()


def resolve(function: str | bytes | Callable[..., object]) -> Callable[..., Any]:
    if isinstance(function, str):
        return _op_named(function)
    return pickle.loads(function) if isinstance(function, bytes) else function


@functools.cache
def _op_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def wire_form(thing: object) -> Any:
    """Ops cannot be pickled, so they travel by name."""
    return str(thing) if isinstance(thing, _OPS) else thing
