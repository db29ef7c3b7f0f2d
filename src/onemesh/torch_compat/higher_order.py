"""Lets torch's higher-order ops, such as `cond` and `flex_attention`, take our tensors.

Their Python functions trace their arguments with `torch.compile`, and then call the op, which has a dispatcher of
its own. Neither step knows our tensors, so both are patched. The first patch also serves a user's `torch.compile`.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from onemesh.torch_compat.after_import import after_import
from onemesh.torch_compat.internals import CATCHING_KEYS

Definition = Callable[..., object] | None

_redirections: dict[type, Callable[..., Any]] = {}


def catch(ours: type[torch.Tensor], kernel: Callable[..., object]) -> None:
    """Run `kernel(name, definition, *args)` for calls with `ours`. `definition` is torch's own, in other ops."""
    usual, key = torch._ops.HigherOrderOperator.dispatch, CATCHING_KEYS.highestPriorityTypeId()
    autograd = (torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA)

    @functools.wraps(usual)
    def dispatch(op: Any, dispatch_key: object, /, *args: object, **kwargs: object) -> object:
        # The op's functions may capture our tensors, whose gradients torch's own way would then drop.
        if dispatch_key != key and not (dispatch_key in autograd and _reach(ours, args, set())):
            return usual(op, dispatch_key, *args, **kwargs)
        definition = op.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        return kernel(op.name(), definition, *args, **kwargs)

    torch._ops.HigherOrderOperator.dispatch = dispatch  # type: ignore[method-assign, assignment]


def skip_compiling(ours: type[torch.Tensor]) -> None:
    """Under `torch.compile`, a function that is given tensors of the class `ours` runs as it is, with all it calls."""
    after_import("torch._dynamo.convert_frame", lambda module: _patch_dynamo(module, ours))


def redirect_compiling(marker: type, convert: Callable[..., object]) -> None:
    """Under `torch.compile`, `convert` takes over a function that is given a module which holds a `marker`."""
    _redirections[marker] = convert


def _patch_dynamo(convert_frame: ModuleType, ours: type[torch.Tensor]) -> None:
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    usual = convert_frame.CatchErrorsWrapper.__call__

    @functools.wraps(usual)
    def convert(self: object, frame: FrameType, *args: object, **kwargs: object) -> ConvertFrameReturn:
        if hasattr(self, "traces_ours"):
            return usual(self, frame, *args, **kwargs)
        named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
        values = [*frame.f_locals.values(), *(x for x in named if issubclass(type(x), torch.nn.Module))]
        for marker, redirected in _redirections.items():
            if _reach(marker, values, set()):
                return redirected(frame, *args, **kwargs)
        if not _reach(ours, values, set()):
            return usual(self, frame, *args, **kwargs)
        # Where torch counts frames, `fullgraph=True` raises for none. A running count must be ended to be set.
        count = getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
        if count and count(-1) >= 0:
            count(1)
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)

    convert_frame.CatchErrorsWrapper.__call__ = convert


def _reach(ours: type, values: Iterable[object], seen: set[int]) -> bool:
    """Whether an object of this class is among `values`, or in their containers, modules and functions."""
    for value in values:
        if issubclass(type(value), ours):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            if _reach(ours, _contents(value), seen):
                return True
    return False


def _contents(value: Any) -> list[object]:
    kind = type(value)  # `isinstance` would run the `__getattr__` of a proxy.
    if issubclass(kind, list | tuple | dict):
        return list(dict.values(value) if issubclass(kind, dict) else value)
    if issubclass(kind, torch.nn.Module):
        return list(vars(value).values())
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind is MethodType:
        return [value.__self__]
    if kind is FunctionType:
        with contextlib.suppress(ValueError):  # It captures a variable that has no value yet.
            captured = inspect.getclosurevars(value)
            named = (
                x for x in captured.globals.values() if issubclass(type(x), torch.Tensor | torch.nn.Module)
            )
            return [*captured.nonlocals.values(), *named]
    return []
