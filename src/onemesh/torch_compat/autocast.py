"""Patches `torch.autocast` to tie the CPU's switch to CUDA's, and lets us step in before the CPU's lists of ops apply.

Our tensors say `cpu` wherever they are, and models turn autocast off, or ask whether it is on, by their tensors'
device: `torch.autocast(x.device.type, enabled=False)`. So inside `torch.autocast("cuda")` both must be one switch.
torch has no hook for that, so `torch.autocast`'s `__enter__` and `__exit__` are wrapped.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch._C import DispatchKey, DispatchKeySet

from onemesh.torch_compat.internals import OpOverload, op_named

# An autocast key just above the CPU's, for which torch has no kernels. A thread has it while the two are tied.
_NAME = "AutocastIPU"
_KEY = torch._C._dispatch_key_parse(_NAME)
_KEYS = DispatchKeySet(_KEY) | DispatchKeySet(DispatchKey.AutocastCPU)
_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.AutocastCPU).add(DispatchKey.PythonDispatcher)
_SAVED = "_before_onemesh"
_libraries: list[torch.library.Library] = []

_State = tuple[bool, dict[str, tuple[bool, torch.dtype]]]


def is_tied() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_KEY)


def _switch(device: str) -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _set(tied: bool, switches: dict[str, tuple[bool, torch.dtype]]) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, tied)
    torch._C._dispatch_tls_set_dispatch_key_excluded(_KEY, not tied)
    for device, (enabled, dtype) in switches.items():
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _follow(device: str) -> _State | None:
    """After this device's switch was set: set the other's. Gives what to put back, if it changed anything."""
    tied, (enabled, dtype) = is_tied(), _switch(device)
    if not (tied and device in ("cpu", "cuda")) and not (enabled and device == "cuda"):
        return None
    other = "cpu" if device == "cuda" else "cuda"
    before = tied, {other: _switch(other)}
    _set(enabled or device == "cpu", {other: (enabled, dtype)})
    return before


def tie(kernel: Callable[..., object], left: Callable[[], None]) -> None:
    """From now on, while they are tied, run `kernel(op, usual, *args)` for each op that either would cast.

    `usual(*args)` goes on past the CPU's lists. `left()` is called at the end of an outermost autocast block.
    """
    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

    def entered(self: torch.autocast) -> torch.autocast:
        enter(self)
        setattr(self, _SAVED, _follow(self.device))
        return self

    def exited(self: torch.autocast, *error: object) -> object:
        result = leave(self, *error)
        if before := vars(self).pop(_SAVED, None):
            _set(*before)
        elif is_tied() and self.device == "cuda":  # It was entered before the first mesh was made.
            _follow("cuda")
        if not torch.is_autocast_enabled("cpu"):
            left()
        return result

    # torch.compile leaves torch's own methods alone, and must do so with these.
    frames = torch._C._dynamo.eval_frame
    for function in (entered, exited):
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, skip)
    torch.autocast.__enter__, torch.autocast.__exit__ = entered, exited  # type: ignore[method-assign]

    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _libraries[0].fallback(torch.library.fallthrough_kernel, _NAME)
    for name in cast_ops("CPU") | cast_ops("CUDA"):
        _libraries[1].impl(name, _with_usual(op_named(name), kernel), _NAME, with_keyset=True)
    _follow("cuda")


def _with_usual(op: OpOverload, kernel: Callable[..., object]) -> Callable[..., object]:
    def caught(keys: DispatchKeySet, *args: object, **kwargs: object) -> object:
        return kernel(op, lambda *a, **k: op.redispatch(keys & _BELOW, *a, **k), *args, **kwargs)

    return caught


def cast_ops(device: str) -> set[str]:
    """The aten ops that torch's autocast treats on "CPU" or "CUDA", as "name" or "name.overload"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device}")
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """No autocast for the ops that one op is made of."""
    with torch._C._ExcludeDispatchKeyGuard(_KEYS.add(DispatchKey.AutocastCUDA)):
        yield
