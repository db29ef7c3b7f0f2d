"""One ordinary PyTorch script drives many devices and machines."""

# Names load on first use: importing torch takes seconds, and the planning commands do not need it.
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "WorkerError": "errors",
    "WorkerLost": "errors",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onemesh' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"onemesh.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
