"""What one worker contributes to a reduction, a scan or a search along split dimensions."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.layout.spans import Box, box_shape
from onemesh.layout.strides import dense_strides
from onemesh.worker.kernels.creation import indices
from onemesh.worker.steps import resolve

Dims = list[int]


def positions(box: Box, dim: int, device: torch.device) -> torch.Tensor:
    return indices(box[dim], device).view(box_shape(box))


def summary(x: torch.Tensor, function: Any, *args: Any) -> Any:
    return function(x, *args)


def required(x: torch.Tensor, condition: torch.Tensor, message: str) -> torch.Tensor:
    def judge(holds: bool) -> None:
        if not holds:
            raise RuntimeError(message)

    devices.get(x.device).check(condition.all(), judge)
    return x.clone()


def power_sum(x: torch.Tensor, order: float, dims: Dims, keepdim: bool, dtype: torch.dtype) -> torch.Tensor:
    return torch.linalg.vector_norm(x, order, dims, keepdim, dtype=dtype).pow_(order)


def log_sum_exp(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype).logsumexp(dims, keepdim=True)


def total(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.sum(dims, keepdim=True, dtype=dtype)


def product(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> torch.Tensor:
    return x.prod(dims[0], keepdim=True, dtype=dtype)


def moments(x: torch.Tensor, box: Box, dims: Dims, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The count, the mean and the sum of squared deviations."""
    variance, mean = torch.var_mean(x.to(dtype), dims, correction=0, keepdim=True)
    count = x.numel() // mean.numel()
    return torch.full_like(variance, count), mean, variance.mul_(count)


def best(x: torch.Tensor, box: Box, dims: Dims, shape: Sequence[int], largest: bool) -> Any:
    """The first extreme, and its global index: along the one dimension, or else in the flattened tensor."""
    pick = torch.max if largest else torch.min
    if len(dims) == 1:
        values, places = pick(x, dims[0], keepdim=True)
        return values, indices(box[dims[0]], x.device)[places]
    value, place = pick(x.reshape(-1), 0, keepdim=True)
    flat = torch.zeros_like(place)
    for span, size, length, step in zip(box, shape, x.shape, dense_strides(x.shape)):
        flat = flat * size + indices(span, x.device)[place // step % length]
    return value.view([1] * x.ndim), flat.view([1] * x.ndim)


def top(x: torch.Tensor, box: Box, dims: Dims, k: int, largest: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values, places = x.topk(min(k, x.shape[dims[0]]), dims[0], largest)
    return values, indices(box[dims[0]], x.device)[places]


def last_record(x: torch.Tensor, box: Box, dims: Dims, scan: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Where `cummax` or `cummin` stands at the end of this piece."""
    values, places = (part.narrow(dims[0], -1, 1) for part in resolve(scan)(x, dims[0]))
    return values.clone(), places + box[dims[0]][0][0]


def scanned(scan: str, x: torch.Tensor, dim: int, before: int, start: int, *totals: torch.Tensor) -> Any:
    """A scan that goes on from the totals of the `before` earlier pieces. This piece begins at `start`."""
    earlier = [part.narrow(dim, 0, before) for part in totals]
    result = resolve(scan)(torch.cat([earlier[0], x], dim), dim)
    if len(totals) == 1:
        return result.narrow(dim, before, x.shape[dim]).to(x.dtype, copy=True)
    values, places = (part.narrow(dim, before, x.shape[dim]) for part in result)
    found = places + (start - before)
    if before:
        found = torch.where(places < before, earlier[1].gather(dim, places.clamp(max=before - 1)), found)
    return values.clone(), found


def histogram(x: torch.Tensor, edges: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    return torch.histogram(x, edges, weight=weight)[0]
