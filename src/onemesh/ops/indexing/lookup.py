"""Kernels that read or write by global index, in a piece that holds one range of each indexed dimension.

Most are named after the aten op that they stand for. Their rules are in `by_index.py`, `embeddings.py`
and `ops/nn/losses.py`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding import index_checks
from onemesh.sharding.wrappers import neutral_value

# A worker's range of a dimension: where it starts, and the dimension's whole length.
Held = tuple[int, int]
Indices = Sequence[Tensor | None]


def embedding(weight: Tensor, indices: Tensor, start: int, rows: int) -> Tensor:
    """Zeros for the rows that other workers hold. An index that none holds fails as it does in torch."""
    local = index_checks.rows_within(indices, rows) - start
    elsewhere = (local < 0) | (local >= len(weight))
    return torch.embedding(weight, local.masked_fill_(elsewhere, 0)).masked_fill_(elsewhere[..., None], 0)


def on_classes(
    op: str, place: int, span: tuple[int, int], classes: int, /, *args: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """A negative log likelihood that ignores other workers' classes. `args[place]` is the target."""
    target, weight, reduction, ignored, *rest = args[place:]
    target, skip = index_checks.targets_within(target, classes, ignored), -1
    elsewhere = (target < span[0]) | (target >= span[1]) | (target == ignored)
    local = (target - span[0]).masked_fill_(elsewhere, skip)
    return resolve(op)(*args[:place], local, weight, reduction, skip, *rest)


def localised(index: Tensor, x: Tensor, dim: int, held: Held, wraps: bool) -> tuple[Tensor, Tensor]:
    """Global indices as places in the piece `x`, and which of them other workers hold."""
    start, size = held
    index = index_checks.index_within(index.long(), dim, size, wraps)
    local = (index.remainder(size) if wraps else index) - start
    return local, (local < 0) | (local >= x.shape[dim])


def _blanked(found: Tensor, elsewhere: Tensor, before: int) -> Tensor:
    """What adds nothing, in place of what other workers hold. `before` dimensions lead those of `elsewhere`."""
    mask = elsewhere.reshape((*elsewhere.shape, *[1] * (found.ndim - before - elsewhere.ndim)))
    return found.masked_fill_(mask, neutral_value("sum", found.dtype))


def gather(x: Tensor, dim: int, index: Tensor, held: Held) -> Tensor:
    local, elsewhere = localised(index, x, dim, held, False)
    return _blanked(x.gather(dim, local.masked_fill_(elsewhere, 0)), elsewhere, 0)


def index_select(x: Tensor, dim: int, index: Tensor, held: Held) -> Tensor:
    local, elsewhere = localised(index, x, dim, held, False)
    return _blanked(x.index_select(dim, local.masked_fill_(elsewhere, 0)), elsewhere, dim)


def _all_localised(
    x: Tensor, indices: Indices, held: Sequence[Held]
) -> tuple[list[int], list[Tensor], Tensor]:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = torch.broadcast_tensors(*(index for index in indices if index is not None))
    pairs = [localised(index, x, dim, held[dim], True) for dim, index in zip(dims, given)]
    return dims, [local for local, _ in pairs], functools.reduce(torch.logical_or, (e for _, e in pairs))


def index_tensor(x: Tensor, indices: Indices, held: Sequence[Held], before: int) -> Tensor:
    dims, places, elsewhere = _all_localised(x, indices, held)
    local = dict(zip(dims, (place.masked_fill(elsewhere, 0) for place in places)))
    found = torch.ops.aten.index(x, [local.get(dim) for dim in range(len(indices))])
    return _blanked(found, elsewhere, before)


def index_put(
    x: Tensor, indices: Indices, values: Tensor, add: bool, held: Sequence[Held], before: int, in_place: bool
) -> Tensor:
    dims, places, elsewhere = _all_localised(x, indices, held)
    target = x if in_place else x.clone()
    front = target.movedim(dims, list(range(len(dims))))
    rest, count = front.shape[len(dims) :], elsewhere.ndim
    shape = (*rest[:before], *elsewhere.shape, *rest[before:])
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    values = values.movedim(list(range(before, before + count)), list(range(count)))
    places = [place.flatten().remainder(size) for place, size in zip(places, front.shape)]
    values, elsewhere = values.reshape(elsewhere.numel(), *rest), elsewhere.flatten()
    if add:
        front.index_put_(tuple(places), _blanked(values.clone(), elsewhere, 0), True)
    elif len(elsewhere):
        entries, none = _own_entries(elsewhere)
        places = [place[entries] for place in places]
        unchanged = front[tuple(place[:1] for place in places)]
        front.index_put_(tuple(places), torch.where(none, unchanged, values[entries]))
    return target


def _own_entries(elsewhere: Tensor) -> tuple[Tensor, Tensor]:
    """For writes, since to filter them the host would have to count: the entry to make in the place of each.

    One for another worker repeats the last of our own. If we have none, which the second result says, all repeat
    the first, and must write back what is there.
    """
    numbers = torch.arange(len(elsewhere), device=elsewhere.device)
    return torch.where(elsewhere, numbers.masked_fill(elsewhere, 0).amax(), numbers), elsewhere.all()


def scatter(
    op: str, held: Held, in_place: bool, x: Tensor, dim: int, index: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """What belongs to other workers goes into a spare slot."""
    local, elsewhere = localised(index, x, dim, held, False)
    padded = torch.cat([x, x.narrow(dim, 0, 1)], dim)
    result = resolve(op)(padded, dim, local.masked_fill_(elsewhere, x.shape[dim]), *args, **kwargs)
    result = result.narrow(dim, 0, x.shape[dim])
    return x.copy_(result) if in_place else result.clone()


def write_slices(
    op: str, held: Held, x: Tensor, dim: int, index: Tensor, source: Any, /, *args: object, **kwargs: object
) -> Tensor:
    """`index_add`, `index_copy` or `index_fill`, of the slices that this worker holds."""
    fills = "fill" in op
    local, elsewhere = localised(index.reshape(-1), x, dim, held, fills)
    local = local.remainder_(x.shape[dim])
    if "add" in op:
        return resolve(op)(x, dim, local, _blanked(source.clone(), elsewhere, dim), *args, **kwargs)
    if not len(local):
        return resolve(op)(x, dim, local, source)
    entries, none = _own_entries(elsewhere)
    local, source = local[entries], source if fills else source.index_select(dim, entries)
    before = x.index_select(dim, local[:1])
    result = resolve(op)(x, dim, local, source)
    return result.index_copy_(dim, local[:1], torch.where(none, before, result.index_select(dim, local[:1])))
