"""What holds for every compiled call: its commands go as one, and an optimizer gives few of them.

This is for the steps that Python runs in part, as with a loop over micro-batches or an optimizer that has no marker.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh.compiler.steps.stand_ins import FUSED_DTYPES
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor

T = TypeVar("T")
Group = dict[str, Any]  # one of an optimizer's `param_groups`


class _Call(threading.local):
    # During the outermost compiled call: the options that are set for the optimizer's step that is running.
    options: list[tuple[Group, str]] | None = None


_call = _Call()


def as_one_step(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    if _call.options is not None:
        return function(*args, **kwargs)
    _hook_optimizers()
    stream = current_pool().stream
    try:
        _call.options = []
        stream.hold()
        return function(*args, **kwargs)
    finally:
        _restore_options()
        _call.options = None
        stream.release()


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_choose_kernels)
    register_optimizer_step_post_hook(_restore_options)


def _choose_kernels(optimizer: Optimizer, *_: object) -> None:
    """On a CPU, torch's optimizers give ten commands for each parameter, unless they are told otherwise."""
    if _call.options is None or not type(optimizer).__module__.startswith("torch.optim."):
        return
    for group in optimizer.param_groups:
        left_open = group.get("foreach", False) is None and not group.get("fused")
        if not left_open or group.get("differentiable") or group.get("capturable"):
            continue
        if any(isinstance(value, torch.Tensor) for value in (*group.values(), *group.get("betas", ()))):
            continue
        if all(_is_dense(p) and (p.grad is None or _is_dense(p.grad)) for p in group["params"]):
            fuses = isinstance(optimizer, Adam) and group["fused"] is None and _can_fuse(optimizer, group)
            _call.options.append((group, name := "fused" if fuses else "foreach"))
            group[name] = True


def _is_dense(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Tensor) and type(tensor._node) is Storage and tensor.is_contiguous()


def _can_fuse(optimizer: Adam, group: Group) -> bool:
    """The fused kernel reads memory in its order, and checks nothing."""
    for parameter in group["params"]:
        if parameter.dtype not in FUSED_DTYPES:
            return False
        for name, value in optimizer.state.get(parameter, {}).items():
            fits = value.dtype is torch.float32 if name == "step" else value.dtype is parameter.dtype
            if not fits or (name != "step" and not _is_dense(value)):
                return False
    return True


def _restore_options(*_: object) -> None:
    while _call.options:
        group, name = _call.options.pop()
        group[name] = None
        if name == "fused":  # Unlike the loop, it would let a later backward pass use the changed values.
            torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])
