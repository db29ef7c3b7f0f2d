"""What holds for every compiled call: its commands go as one, and Adam uses its fused kernel.

This is for the steps that Python runs in part, as with a loop over micro-batches or an optimizer that has no marker.
"""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.optim import Adam, AdamW, Optimizer

from onemesh.compiler.steps.stand_ins import FUSED_DTYPES
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import foreach

T = TypeVar("T")


class _Call(threading.local):
    running = False


_call = _Call()


def as_one_step(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    if _call.running:
        return function(*args, **kwargs)
    _prefer_fused()
    stream = current_pool().stream
    try:
        _call.running = True
        stream.hold()
        return function(*args, **kwargs)
    finally:
        _call.running = False
        stream.release()


@functools.cache
def _prefer_fused() -> None:
    foreach.prefer_fused(_can_fuse)


def _can_fuse(optimizer: Optimizer, parameters: list[torch.Tensor]) -> bool:
    """The fused kernel reads memory in its order, and checks nothing."""
    if not _call.running or type(optimizer) not in (Adam, AdamW):
        return False
    for parameter in parameters:
        state = dict(optimizer.state.get(parameter, {}))
        count, gradient = state.pop("step", None), [] if parameter.grad is None else [parameter.grad]
        if parameter.dtype not in FUSED_DTYPES or (count is not None and count.dtype is not torch.float32):
            return False
        if not all(
            _is_dense(x) and x.dtype is parameter.dtype for x in (parameter, *gradient, *state.values())
        ):
            return False
    return True


def _is_dense(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Tensor) and type(tensor._node) is Storage and tensor.is_contiguous()
