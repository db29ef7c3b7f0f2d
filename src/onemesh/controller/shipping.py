"""Pickles a user's function as it stands now."""

import io
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import cloudpickle

from onemesh.controller.sites import LIBRARIES


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> Any:
        """cloudpickle refuses modules that have a class of their own, as `torch.backends.cudnn` has."""
        if (
            isinstance(thing, ModuleType)
            and type(thing) is not ModuleType
            and sys.modules.get(thing.__name__) is thing
        ):
            return import_module, (thing.__name__,)
        return super().reducer_override(thing)


def shipped(payload: Any, *functions: Any) -> bytes:
    """Pickle `payload`, with the user's own modules that define it or `functions` by value.

    By name, a worker would import such a module afresh, and miss what the user has changed in it since.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    named = (
        getattr(getattr(function, "func", function), "__module__", None) for function in (payload, *functions)
    )
    modules = [
        module
        for name in set(named) - {None, "__main__", *registered}
        if (module := sys.modules.get(name or ""))
        and (path := getattr(module, "__file__", None))
        and not path.startswith(LIBRARIES)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO()).dump(payload)
        return file.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
