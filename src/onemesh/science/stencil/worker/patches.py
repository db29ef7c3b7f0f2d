"""Patches, which are tensors that know which cells of a grid they hold, and copies between them."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from onemesh.layout import blocks
from onemesh.layout.blocks import Block

T = TypeVar("T")

# Work whose tensors are fixed, though not their addresses, so that it can be repeated without planning it again.
Task = Callable[[], object]


class Buffer:
    """Contiguous memory that can be swapped for other memory, under all the views that it tracks."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._views: list[tuple[weakref.ref[torch.Tensor], int, torch.Size, tuple[int, ...]]] = []
        self._offset = int(memory.storage_offset())
        self.whole = self.track(memory)

    def track(self, view: torch.Tensor) -> torch.Tensor:
        """A tensor for the same cells as `view`, which follows this buffer's memory."""
        view = alias(view)
        offset = int(view.storage_offset()) - self._offset
        self._views.append((weakref.ref(view), offset, view.shape, view.stride()))
        return view

    def attach(self, memory: torch.Tensor) -> None:
        storage, self._offset = memory.untyped_storage(), int(memory.storage_offset())
        for reference, offset, shape, strides in self._views:
            if (view := reference()) is not None:
                view.set_(storage, self._offset + offset, shape, strides)

    def detach(self) -> None:
        self._views = [entry for entry in self._views if entry[0]() is not None]
        for reference, *_ in self._views:
            if (view := reference()) is not None:
                view.set_()  # type: ignore[call-overload]


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that is no view, and so keeps no other tensor alive."""
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class Patch(NamedTuple):
    data: torch.Tensor
    block: Block
    buffer: Buffer | None = None

    def view(self, block: Block) -> torch.Tensor:
        view = self.data[tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(block, self.block))]
        return self.buffer.track(view) if self.buffer else view

    def part(self, block: Block) -> "Patch":
        return Patch(self.view(block), block, self.buffer)

    def folded(self, start: int, block: Block) -> "Patch":
        """A stretch of a flat patch, as the cells of `block`."""
        view = self.data[start : start + blocks.volume(block)].view(blocks.shape_of(block))
        return Patch(self.buffer.track(view) if self.buffer else view, block, self.buffer)


# For each field, disjoint patches that hold what is read of it.
Sources = Mapping[int, Sequence[Patch]]


def as_zyx(entries: Sequence[T], missing: T) -> tuple[T, ...]:
    """Kernels see three axes. They stream along z and vectorise along x, so a 2-D grid has no y."""
    if len(entries) == 2:
        return (entries[0], missing, entries[1])
    return (missing, missing, *entries)[-3:]


def flat_zyx(pairs: Sequence[tuple[T, T]], missing: tuple[T, T]) -> list[T]:
    return [entry for pair in as_zyx(pairs, missing) for entry in pair]


def within(patches: Iterable[Patch], block: Block) -> list[Patch]:
    """The parts of `patches` that lie in `block`."""
    common = ((patch, blocks.overlap(patch.block, block)) for patch in patches)
    return [patch.part(part) for patch, part in common if blocks.volume(part)]


def repeats(patch: Patch, wanted: Block, shape: Sequence[int]) -> list[Patch]:
    """The parts of `wanted` that `patch` holds, also round periodic edges."""
    return [patch.part(source)._replace(block=at) for source, at in blocks.images(patch.block, wanted, shape)]


def assembled(patches: Sequence[Patch], block: Block, blank: Callable[[Block], Patch]) -> tuple[Patch, Task]:
    """One patch for `block`, and the task that fills in what the patches hold."""
    parts = within(patches, block)
    if len(parts) == 1 and parts[0].block == block:
        return parts[0], copier([])
    whole = blank(block)
    return whole, copier([(whole.view(part.block), part.data) for part in parts])


def zeros(like: torch.Tensor, block: Block) -> Patch:
    return Patch(like.new_zeros(blocks.shape_of(block)), block)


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
