"""The buffers of a stencil's loop, which are freed between calls: planning is slow, so the plan is kept."""

import ctypes
import mmap
from collections.abc import Sequence

import torch

from onemesh.comm.transports.cpu import CPU
from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.runtime.worker import heap
from onemesh.science.stencil.worker.patches import Buffer, Patch

# Buffers up to this size keep their memory between runs.
_KEPT_BYTES = 128 << 10
_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None)


class Workspace:
    """`save_memory` puts a low peak of memory before the time that it takes to touch fresh pages."""

    def __init__(self, dtype: torch.dtype, device: torch.device, save_memory: bool = False) -> None:
        self.dtype, self.device, self._save_memory = dtype, device, save_memory
        self._inputs: list[Buffer] = []
        self._owned: list[tuple[Buffer, tuple[int, ...], bool]] = []

    def on_input(self, field: torch.Tensor, block: Block) -> Patch:
        """A patch on an input, which each `restore` replaces."""
        self._inputs.append(buffer := Buffer(field))
        return Patch(buffer.whole, block, buffer)

    def blank(self, block: Block, zeroed: bool = False, result: bool = False) -> Patch:
        """A `result` gets new memory in each run, however small it is."""
        data = self._allocate(shape := blocks.shape_of(block), zeroed)
        if data.nbytes <= _KEPT_BYTES and not result:
            return Patch(data, block)
        self._owned.append((buffer := Buffer(data), shape, zeroed))
        return Patch(buffer.whole, block, buffer)

    def release(self) -> None:
        for buffer in (*self._inputs, *(buffer for buffer, _, _ in self._owned)):
            buffer.detach()

    def restore(self, fields: Sequence[torch.Tensor]) -> None:
        for buffer, field in zip(self._inputs, fields, strict=True):
            buffer.attach(field)
        for buffer, shape, zeroed in self._owned:
            buffer.attach(self._allocate(shape, zeroed))

    def _allocate(self, shape: tuple[int, ...], zeroed: bool) -> torch.Tensor:
        data = allocated(shape, self.dtype, self.device, self._save_memory)
        return data.zero_() if zeroed else data


def allocated(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = CPU, save_memory: bool = False
) -> torch.Tensor:
    data = torch.empty(shape, dtype=dtype, device=device)
    if data.nbytes >= 2 * _HUGE_PAGE and data.is_cpu and not _is_resident(data):
        if save_memory:
            heap.give_back()  # The freed memory that the heap keeps did not fit.
        if hasattr(mmap, "MADV_HUGEPAGE"):
            # First touching small pages takes as long as many steps do.
            _libc.madvise(_page(data.data_ptr()), ctypes.c_size_t(data.nbytes), mmap.MADV_HUGEPAGE)
    return data


def _is_resident(data: torch.Tensor) -> bool:
    flags = ctypes.c_ubyte()
    _libc.mincore(_page(data.data_ptr() + data.nbytes // 2), ctypes.c_size_t(1), ctypes.byref(flags))
    return bool(flags.value & 1)


def _page(address: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(address // mmap.PAGESIZE * mmap.PAGESIZE)
