"""Finds the tensors of a model that share memory, so that they go on sharing it on the workers."""

import gc
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from onemesh.layout.strides import may_overlap
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.writes import byte_range
from onemesh.torch_compat import internals


class Sharers(NamedTuple):
    """`base` is dense, and has all the elements of `tensors`. It is one of them, if one will do."""

    base: torch.Tensor
    tensors: Sequence[torch.Tensor]


def sharers_of(own: Sequence[torch.Tensor], attributes: Collection[int]) -> Iterator[Sharers]:
    """The plain tensors in `own`, in groups, with the other tensors of the program that are views of them.

    Another name for all of a tensor, as in an earlier `state_dict()`, is left behind, as it is by `model.to`,
    unless its `id` is in `attributes`.
    """
    by_storage: dict[int, list[torch.Tensor]] = defaultdict(list)
    for tensor in own:
        by_storage[internals.storage_key(tensor) if tensor.numel() else id(tensor)].append(tensor)
    held = {key for key, group in by_storage.items() if _has_other_holders(group)}
    known = {id(tensor) for tensor in own}
    shapes = {key: set(map(_geometry, by_storage[key])) for key in held}
    for other in _plain_tensors() if held else ():
        if id(other) not in known and (key := internals.storage_key(other)) in held:
            is_view = other.dtype == by_storage[key][0].dtype and _geometry(other) not in shapes[key]
            if other.numel() and (is_view or id(other) in attributes):
                by_storage[key].append(other)
    for group in by_storage.values():
        for tensors in _overlapping(group):
            if any(id(tensor) in known for tensor in tensors):
                yield Sharers(_base(tensors), tensors)


def _has_other_holders(group: Sequence[torch.Tensor]) -> bool:
    """Searching the whole program is slow, so not for a lone buffer such as `arange(n).expand(1, n)`."""
    first = group[0]
    made_in_place = len(group) == 1 and internals.is_view(first) and not internals.base_is_named(first)
    return first.numel() > 0 and internals.storage_holders(first) > len(group) + made_in_place


def _plain_tensors() -> Iterator[torch.Tensor]:
    kinds = (torch.Tensor, torch.nn.Parameter)
    found = (thing for thing in gc.get_objects() if type(thing) in kinds)
    return (tensor for tensor in found if internals.has_storage(tensor))


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _overlapping(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Parameters that only lie side by side, as in a mapped file, have nothing in common."""
    run: list[torch.Tensor] = []
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: byte_range(tensor)[0]):
        start, stop = byte_range(tensor)
        if run and start >= end:
            yield run
            run = []
        run.append(tensor)
        end = max(end, stop)
    yield run


def _base(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(tensors) == 1:
        return tensors[0]
    start, stop = min(byte_range(t)[0] for t in tensors), max(byte_range(t)[1] for t in tensors)
    for tensor in tensors:
        dense = tensor.nbytes == stop - start and not may_overlap(tuple(tensor.shape), tensor.stride())
        if dense and byte_range(tensor) == (start, stop) and not internals.lazy_bits(tensor):
            return tensor
    narrowest = min(tensors, key=lambda tensor: tensor.itemsize)
    widest = max(tensor.itemsize for tensor in tensors)
    start -= start % widest
    return narrowest.detach().as_strided(
        [(stop - start) // narrowest.itemsize], [1], start // narrowest.itemsize
    )


def view_like(tensor: torch.Tensor, base: torch.Tensor, sent: Tensor) -> torch.Tensor:
    """The view of `sent` that `tensor` is of `base`."""
    offset = (byte_range(tensor)[0] - byte_range(base)[0]) // tensor.itemsize
    if tensor.dtype != base.dtype:
        sent = sent.as_strided([sent.numel()], [1]).view(tensor.dtype)  # type: ignore[assignment]
    view = sent.as_strided(tensor.shape, tensor.stride(), offset)
    return internals.with_lazy_bits(view, internals.lazy_bits(tensor))
