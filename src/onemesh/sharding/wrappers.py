"""Kernels that a plan runs in the place of an op, or round it: for empty pieces, one seed, or the host."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np
import torch

from onemesh.nested import leaves, mapped
from onemesh.runtime.protocol.functions import resolve
from onemesh.torch_compat.internals import version


def neutral_value(op: str, dtype: torch.dtype) -> float:
    if op == "sum" and dtype.is_floating_point:
        return -0.0  # adding 0.0 would turn a -0.0 into 0.0
    if op not in ("min", "max"):
        return int(op == "product")
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def neutral(
    shapes: Sequence[Sequence[int] | None], dtypes: Sequence[torch.dtype], op: str, device: torch.device
) -> object:
    """The results of a worker with an empty share."""
    results = [
        None if shape is None else torch.full(shape, neutral_value(op, dtype), dtype=dtype, device=device)
        for shape, dtype in zip(shapes, dtypes)
    ]
    return results[0] if len(results) == 1 else results


def with_zeros(
    function: str | bytes | Callable[..., object],
    places: Sequence[int],
    /,
    *args: torch.Tensor,
    **kwargs: object,
) -> object:
    return resolve(function)(
        *(torch.zeros_like(a) if i in places else a for i, a in enumerate(args)), **kwargs
    )


def seeded(
    function: str | bytes | Callable[..., object], key: int, /, *args: object, **kwargs: object
) -> object:
    """A random op on whole inputs: with one seed, every worker draws the same."""
    torch.manual_seed(key)
    random.seed(key)
    np.random.seed(key % 2**32)
    return resolve(function)(*args, **kwargs)


def on_host(
    function: str | bytes | Callable[..., object], device: torch.device, /, *args: object, **kwargs: object
) -> object:
    """An op that has no kernel for the device."""
    tensors = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, torch.Tensor)]
    copies = {id(tensor): tensor.cpu() for tensor in tensors}
    args, kwargs = mapped(
        (args, kwargs), lambda x: torch.device("cpu") if x is device else copies.get(id(x), x)
    )
    result = resolve(function)(*args, **kwargs)
    for tensor in tensors:
        if version(copies[id(tensor)]):
            tensor.copy_(copies[id(tensor)])
    result = tuple(result) if isinstance(result, tuple) else result  # to `mapped`, a named one is a leaf
    return mapped(result, lambda x: x.to(device) if isinstance(x, torch.Tensor) else x)
