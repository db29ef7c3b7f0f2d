"""Packs a local tensor's bytes for the wire, and reads and writes boxes of it."""

import math
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh.layout.spans import Box


class Packed(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    data: Any  # a uint8 array, which NumPy's stubs do not count as a buffer before Python 3.12

    def __reduce__(self) -> tuple[object, ...]:
        return _arrived, (self.dtype, self.shape, pickle.PickleBuffer(self.data))


def _arrived(dtype: torch.dtype, shape: tuple[int, ...], data: bytearray) -> Packed:
    return Packed(dtype, shape, np.frombuffer(data, np.uint8))


def pack(tensor: torch.Tensor, copy: bool = False) -> Packed:
    """A tensor's bytes in row-major order. Without `copy` they may be the tensor's own memory."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if copy or flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
    return Packed(tensor.dtype, tuple(tensor.shape), data)


def unpack(packed: Packed) -> torch.Tensor:
    if not packed.data.size:
        if all(packed.shape):  # See `Channel.receive`.
            raise MemoryError(
                f"there was no room for its {math.prod(packed.shape) * packed.dtype.itemsize:,} bytes"
            )
        return torch.empty(packed.shape, dtype=packed.dtype, device="cpu")
    return torch.from_numpy(packed.data).view(packed.dtype).view(packed.shape)


def _narrowed(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    for dim, span in enumerate(box):
        if len(span) <= 1:
            start, stop = span[0] if span else (0, 0)
            if stop - start != tensor.shape[dim]:
                tensor = tensor.narrow(dim, start, stop - start)
    return tensor


def is_block(box: Box) -> bool:
    return all(len(span) <= 1 for span in box)


def take(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    """A box of a tensor: a view if it is one block, or else a copy."""
    tensor = _narrowed(tensor, box)
    for dim, span in enumerate(box):
        if len(span) > 1:
            tensor = torch.cat([tensor.narrow(dim, start, stop - start) for start, stop in span], dim)
    return tensor


def put(tensor: torch.Tensor, box: Box, values: torch.Tensor) -> None:
    """Write `values` into a box of a tensor."""
    dim = next((dim for dim, span in enumerate(box) if len(span) > 1), None)
    if dim is None:
        _narrowed(tensor, box).copy_(values)
        return
    for (start, stop), part in zip(box[dim], values.split([stop - start for start, stop in box[dim]], dim)):
        put(tensor, (*box[:dim], ((start, stop),), *box[dim + 1 :]), part)
