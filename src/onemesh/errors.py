"""The errors and warnings that users see."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A file or an argument is bad. The message is one line: the file, the place and the cause."""


class MissingExtra(ImportError):
    """An optional dependency is not installed."""


class WorkerError(RuntimeError):
    """An op failed on a worker. Tensors that do not depend on it live on."""


class WorkerLost(RuntimeError):
    """A worker died or stopped answering."""

    def __init__(self, message: str, worker_id: int) -> None:
        super().__init__(message, worker_id)
        self.worker_id = worker_id

    def __str__(self) -> str:
        return str(self.args[0])


class DeviceLost(Exception):
    """On a worker: it can run nothing more on its GPU, and must end. The user sees `WorkerLost`."""


class FallbackWarning(UserWarning):
    """An op had no rule, and ran on gathered inputs; or no kernel for its device, and ran on the host."""


class FallbackError(RuntimeError):
    """An op would fall back, which strict mode forbids."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{module} is not installed: run `pip install '.[{extra}]'` in the onemesh checkout."
        ) from error
