"""Kernels of the factories: each builds one worker's piece of a new tensor, from its box."""

from collections.abc import Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.layout.spans import Box, box_shape
from onemesh.layout.strides import dense_strides
from onemesh.ops.shares import indices

Shape = Sequence[int]


def filled(
    shape: Shape, strides: Sequence[int], dtype: torch.dtype, device: torch.device, fill: complex | None
) -> torch.Tensor:
    piece = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return piece if fill is None else piece.fill_(fill)


def full(box: Box, dtype: torch.dtype, device: torch.device, fill: complex | None) -> torch.Tensor:
    return filled(box_shape(box), dense_strides(box_shape(box)), dtype, device, fill)


def arange(box: Box, dtype: torch.dtype, device: torch.device, start: float, step: float) -> torch.Tensor:
    places = indices(box[0], device)
    if dtype == torch.int64 or (not dtype.is_floating_point and isinstance(start + step, int)):
        return places.mul_(int(step)).add_(int(start)).to(dtype)
    return places.double().mul_(step).add_(start).to(dtype)


def linspace(
    box: Box, dtype: torch.dtype, device: torch.device, start: Any, end: Any, steps: int
) -> torch.Tensor:
    """From both ends towards the middle, so that both are exact."""
    if not (dtype.is_floating_point or dtype.is_complex):
        start, end = int(start), int(end)
    places, step = indices(box[0], device).double(), (end - start) / max(steps - 1, 1)
    low = places < max(steps // 2, 1)
    return torch.where(low, start + step * places, end - step * (steps - 1 - places)).to(dtype)


def eye(box: Box, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return (indices(box[0], device)[:, None] == indices(box[1], device)).to(dtype)


def constant(data: bytes, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A plain tensor that an op of a compiled graph made for itself."""
    return devices.get(device).upload(torch.frombuffer(bytearray(data), dtype=dtype).view(tuple(shape)))
