"""Keeps plain CUDA gradients from reaching the autograd nodes of tensors on a mesh.

Those nodes are the CPU's and have no stream, so torch's engine would end in an internal assert.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from onemesh.nested import mapped
from onemesh.one_gpu.residence import on_gpus
from onemesh.torch_compat import internals


def adapt() -> None:
    internals.convert_given_gradients(_onto_mesh)
    for name in internals.in_place_ops_with_operands():
        internals.catch_whole(name, _write)


def _onto_mesh(output: object, gradient: Tensor) -> Tensor:
    """For `y.backward(gradient)`."""
    if isinstance(output, Tensor) and on_gpus(output) and gradient.is_cuda:
        return torch.zeros_like(output, dtype=gradient.dtype) + gradient
    return gradient


def _write(usual: Callable[..., Tensor], target: Tensor, *args: object, **kwargs: object) -> Tensor:
    """For `total += loss`, where `total` is plain. The fetch is then an op of its own, with its own gradient."""
    if target.is_cuda:
        args, kwargs = mapped((args, kwargs), lambda x: x.cpu().to(target.device) if on_gpus(x) else x)
    return usual(target, *args, **kwargs)
