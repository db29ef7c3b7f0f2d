"""Tensors that know which cells of the grid they hold."""

import ctypes
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.worker import heap

_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None)
T = TypeVar("T")

# Work whose tensors are fixed, so that it can be repeated without planning it again.
Task = Callable[[], object]


class Patch(NamedTuple):
    data: torch.Tensor
    block: Block

    def view(self, block: Block) -> torch.Tensor:
        return self.data[tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(block, self.block))]

    def part(self, block: Block) -> "Patch":
        return Patch(self.view(block), block)


# For each field, disjoint patches that hold what is read of it.
Sources = Mapping[int, Sequence[Patch]]


def as_zyx(entries: Sequence[T], missing: T) -> tuple[T, ...]:
    """Kernels see three axes. They stream along z and vectorise along x, so a 2-D grid has no y."""
    if len(entries) == 2:
        return (entries[0], missing, entries[1])
    return (missing, missing, *entries)[-3:]


def blank(block: Block, dtype: torch.dtype, device: torch.device) -> Patch:
    data = torch.empty(blocks.shape_of(block), dtype=dtype, device=device)
    if data.is_cpu and data.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        _make_room(data)
    return Patch(data, block)


def _make_room(data: torch.Tensor) -> None:
    """Prepares for the first writes to a large tensor."""
    start, middle = ((data.data_ptr() + at) // mmap.PAGESIZE * mmap.PAGESIZE for at in (0, data.nbytes // 2))
    resident = ctypes.c_ubyte()
    _libc.mincore(ctypes.c_void_p(middle), ctypes.c_size_t(1), ctypes.byref(resident))
    if not resident.value & 1:
        # The freed memory that the heap keeps did not fit, and would add to the peak.
        heap.give_back()
        # First touching small pages takes as long as many steps do.
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(data.nbytes), mmap.MADV_HUGEPAGE)


def within(patches: Iterable[Patch], block: Block) -> list[Patch]:
    """The parts of `patches` that lie in `block`."""
    common = ((patch, blocks.overlap(patch.block, block)) for patch in patches)
    return [patch.part(part) for patch, part in common if blocks.volume(part)]


def repeats(patch: Patch, wanted: Block, shape: Sequence[int]) -> list[Patch]:
    """The parts of `wanted` that `patch` holds, also round periodic edges."""
    return [Patch(patch.view(source), at) for source, at in blocks.images(patch.block, wanted, shape)]


def assembled(patches: Sequence[Patch], block: Block, like: torch.Tensor) -> tuple[Patch, Task]:
    """One patch for `block`, and the task that fills it. What no patch holds is zero."""
    parts = within(patches, block)
    if len(parts) == 1 and parts[0].block == block:
        return parts[0], copier([])
    whole = Patch(like.new_zeros(blocks.shape_of(block)), block)
    return whole, copier([(whole.view(part.block), part.data) for part in parts])


def copier(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Task:
    def copy() -> None:
        for target, source in pairs:
            target.copy_(source)

    return copy


def in_turn(tasks: Sequence[Task]) -> Task:
    def run() -> None:
        for task in tasks:
            task()

    return run
