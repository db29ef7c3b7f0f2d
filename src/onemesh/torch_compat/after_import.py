"""Runs a function once a module has been imported, without importing it, by a finder on `sys.meta_path`.

Python has no other hook for that, and to import the module ourselves would take seconds. `import onemesh` needs it to
register its backend and to watch the meta device, and `one_gpu.trainers` for trainers imported after the first mesh.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Finder:
    """Finds the awaited modules as Python would, and leaves all others to the next finder."""

    def __init__(self) -> None:
        self.awaited: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self.awaited else None
        loader: Any = spec and spec.loader
        if loader is None:
            return None
        load = loader.exec_module

        def load_and_call(module: ModuleType) -> None:
            del loader.exec_module
            load(module)
            for callback in self.awaited.pop(name, ()):
                callback(module)

        loader.exec_module = load_and_call
        return spec


_finder = _Finder()


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` now, if the module is loaded, or else when it has been."""
    if (module := sys.modules.get(name)) is not None:
        callback(module)
        return
    _finder.awaited.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
