"""Look-ups by global index in a table of which this worker holds one range."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding import index_checks
from onemesh.sharding.wrappers import neutral_value


def embedding(weight: torch.Tensor, indices: torch.Tensor, start: int, rows: int) -> torch.Tensor:
    """Zeros for the rows that other workers hold. An index that none holds fails as it does in torch."""
    local = index_checks.rows_within(indices, rows) - start
    elsewhere = (local < 0) | (local >= len(weight))
    return torch.embedding(weight, local.masked_fill_(elsewhere, 0)).masked_fill_(elsewhere[..., None], 0)


def on_classes(function: Any, place: int, span: tuple[int, int], classes: int, /, *args: Any) -> Any:
    """A negative log likelihood that ignores other workers' classes. `args[place]` is the target."""
    target, weight, reduction, ignored, *rest = args[place:]
    target, skip = index_checks.targets_within(target, classes, ignored), -1
    local = (target - span[0]).masked_fill_(
        (target < span[0]) | (target >= span[1]) | (target == ignored), skip
    )
    return resolve(function)(*args[:place], local, weight, reduction, skip, *rest)


# A worker's range of a dimension: where it starts, and the dimension's whole length.
Held = tuple[int, int]


def _localised(index: torch.Tensor, x: torch.Tensor, dim: int, held: Held, wraps: bool) -> Any:
    """Global indices as places in the piece `x`, and which of them other workers hold."""
    start, size = held
    index = index_checks.index_within(index.long(), dim, size, wraps)
    local = (index.remainder(size) if wraps else index) - start
    return local, (local < 0) | (local >= x.shape[dim])


def _blanked(found: torch.Tensor, elsewhere: torch.Tensor, before: int) -> torch.Tensor:
    """What adds nothing, in place of what other workers hold. `before` dimensions lead those of `elsewhere`."""
    mask = elsewhere.reshape((*elsewhere.shape, *[1] * (found.ndim - before - elsewhere.ndim)))
    return found.masked_fill_(mask, neutral_value("sum", found.dtype))


def gather(x: torch.Tensor, dim: int, index: torch.Tensor, held: Held) -> torch.Tensor:
    local, elsewhere = _localised(index, x, dim, held, False)
    return _blanked(x.gather(dim, local.masked_fill_(elsewhere, 0)), elsewhere, 0)


def index_select(x: torch.Tensor, dim: int, index: torch.Tensor, held: Held) -> torch.Tensor:
    local, elsewhere = _localised(index, x, dim, held, False)
    return _blanked(x.index_select(dim, local.masked_fill_(elsewhere, 0)), elsewhere, dim)


def _all_localised(x: torch.Tensor, indices: Sequence[Any], held: Sequence[Held]) -> Any:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = torch.broadcast_tensors(*(indices[dim] for dim in dims))
    pairs = [_localised(index, x, dim, held[dim], True) for dim, index in zip(dims, given)]
    return dims, [local for local, _ in pairs], functools.reduce(torch.logical_or, (e for _, e in pairs))


def index(x: torch.Tensor, indices: Sequence[Any], held: Sequence[Held], before: int) -> torch.Tensor:
    dims, places, elsewhere = _all_localised(x, indices, held)
    local = dict(zip(dims, (place.masked_fill(elsewhere, 0) for place in places)))
    return _blanked(
        torch.ops.aten.index(x, [local.get(dim) for dim in range(len(indices))]), elsewhere, before
    )


def index_put(
    x: torch.Tensor,
    indices: Sequence[Any],
    values: torch.Tensor,
    accumulate: bool,
    held: Sequence[Held],
    before: int,
    in_place: bool,
) -> torch.Tensor:
    dims, places, elsewhere = _all_localised(x, indices, held)
    target = x if in_place else x.clone()
    front = target.movedim(dims, list(range(len(dims))))
    rest, count = front.shape[len(dims) :], elsewhere.ndim
    shape = (*rest[:before], *elsewhere.shape, *rest[before:])
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    values = values.movedim(list(range(before, before + count)), list(range(count)))
    places = [place.flatten().remainder(size) for place, size in zip(places, front.shape)]
    values, elsewhere = values.reshape(elsewhere.numel(), *rest), elsewhere.flatten()
    if accumulate:
        front.index_put_(places, _blanked(values.clone(), elsewhere, 0), True)
    elif len(elsewhere):
        entries, none = _own_entries(elsewhere)
        places = [place[entries] for place in places]
        front.index_put_(
            places, torch.where(none, front[tuple(place[:1] for place in places)], values[entries])
        )
    return target


def _own_entries(elsewhere: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For writes, since to filter them the host would have to count: the entry to make in the place of each.

    One for another worker repeats the last of our own. If we have none, which the second result says, all repeat
    the first, and must write back what is there.
    """
    numbers = torch.arange(len(elsewhere), device=elsewhere.device)
    return torch.where(elsewhere, numbers.masked_fill(elsewhere, 0).amax(), numbers), elsewhere.all()


def scatter(
    function: str,
    held: Held,
    in_place: bool,
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """What belongs to other workers goes into a spare slot."""
    local, elsewhere = _localised(index, x, dim, held, False)
    padded = torch.cat([x, x.narrow(dim, 0, 1)], dim)
    result = resolve(function)(padded, dim, local.masked_fill_(elsewhere, x.shape[dim]), *args, **kwargs)
    result = result.narrow(dim, 0, x.shape[dim])
    return x.copy_(result) if in_place else result.clone()


def write_slices(
    function: str,
    held: Held,
    x: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """`index_add`, `index_copy` or `index_fill`, of the slices that this worker holds."""
    fills = "fill" in function
    local, elsewhere = _localised(index.reshape(-1), x, dim, held, fills)
    local = local.remainder_(x.shape[dim])
    if "add" in function:
        return resolve(function)(x, dim, local, _blanked(source.clone(), elsewhere, dim), *args, **kwargs)
    if not len(local):
        return resolve(function)(x, dim, local, source)
    entries, none = _own_entries(elsewhere)
    local, source = local[entries], source if fills else source.index_select(dim, entries)
    before = x.index_select(dim, local[:1])
    result = resolve(function)(x, dim, local, source)
    return result.index_copy_(dim, local[:1], torch.where(none, before, result.index_select(dim, local[:1])))
