"""Ops for which the controller needs a value: to answer a question, to raise, or to know a shape. Each waits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.sharding.op_table import Op, aten, handler
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals


@handler(aten._local_scalar_dense)
def _item(op: Op, tensor: Tensor) -> complex:
    return tensor.item()


@handler(aten.equal.default)
def _equal(op: Op, a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@handler(aten.allclose.default)
def _allclose(op: Op, *args: Any) -> bool:
    return bool(torch.isclose(*args).all())


@handler(aten.is_same_size)
def _same_size(op: Op, a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape


@handler(aten._assert_async, aten._linalg_check_errors)
def _check_here(op: Op, status: Tensor, *args: object, **kwargs: object) -> None:
    """Run here, the check raises torch's own error, such as `LinAlgError`, at the user's line."""
    op.func(status.to_torch(), *args, **kwargs)


@handler(aten._assert_tensor_metadata)
def _check_metadata(op: Op, x: Tensor, *args: object, device: object = None, **kwargs: object) -> None:
    op.func(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), *args, **kwargs)


def _split_at(
    usual: Callable[..., Sequence[torch.Tensor]], x: torch.Tensor, places: torch.Tensor, dim: int = 0
) -> Sequence[torch.Tensor]:
    """torch reads the places straight from their memory."""
    return torch.tensor_split(x, places.cpu(), dim) if isinstance(places, Tensor) else usual(x, places, dim)


internals.catch_whole("tensor_split.tensor_indices_or_sections", _split_at)
