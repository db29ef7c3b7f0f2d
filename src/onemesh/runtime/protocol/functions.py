"""How functions travel to workers: ops by name, and a user's function pickled as it stands now."""

import functools
import io
import pickle
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from onemesh.runtime.protocol.sites import LIBRARIES
from onemesh.torch_compat import internals


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> object:
        """cloudpickle refuses modules that have a class of their own, as `torch.backends.cudnn` has."""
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


def resolve(function: str | bytes | Callable[..., object]) -> Callable[..., Any]:
    if isinstance(function, str):
        return functools.reduce(getattr, function.split("."), torch.ops)  # type: ignore[return-value]
    return pickle.loads(function) if isinstance(function, bytes) else function


@dataclass(frozen=True)
class _Format:
    """pickle would name a memory format through any module that has imported torch, even one that workers lack."""

    name: str

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return pkgutil.resolve_name, (self.name,)


def wire_form(thing: object) -> Any:
    """Ops cannot be pickled, so they travel by name."""
    if isinstance(thing, torch.memory_format):
        return _Format(str(thing))
    is_op = isinstance(thing, internals.OpOverload | internals.OpOverloadPacket)
    return str(thing) if is_op else thing
