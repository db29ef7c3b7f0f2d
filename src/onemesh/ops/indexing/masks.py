"""`nonzero`, `x[mask]` and other ops with data-dependent shapes. The controller waits for the workers' counts.

Each worker keeps what it finds. The kernels, which workers run as SPMD calls, come first; the rules follow.
"""

from collections.abc import Callable, Sequence

import torch

from onemesh.comm.communicator import Communicator
from onemesh.layout.batches import expert_axes
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import index_along
from onemesh.ops.indexing.lookup import Indices
from onemesh.ops.registry import composite, rule
from onemesh.ops.shares import beside, funnelled, placed, reduced_layout
from onemesh.runtime.protocol.commands import PerRank
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.op_table import UNTRUSTED_META, aten
from onemesh.tensors import spmd
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import spec_of

# A worker's piece of the result, and its length along the data-dependent dimension.
Found = tuple[list[torch.Tensor], int]


def local_nonzero(comm: Communicator, mask: torch.Tensor, dim: int, start: int) -> Found:
    places = mask.nonzero()
    places[:, dim] += start
    return [places], len(places)


def local_repeat_interleave(comm: Communicator, repeats: torch.Tensor, start: int) -> Found:
    owners = torch.repeat_interleave(repeats) + start
    return [owners], len(owners)


def local_select(comm: Communicator, x: torch.Tensor, mask: torch.Tensor, dim: int) -> Found:
    chosen = torch.ops.aten.index(x, [*[None] * dim, mask])
    return [chosen], chosen.shape[dim]


def count_true(comm: Communicator, mask: torch.Tensor) -> int:
    return int(mask.sum())


def local_put(
    comm: Communicator, x: torch.Tensor, mask: torch.Tensor, dim: int, values: torch.Tensor, add: bool
) -> torch.Tensor:
    return torch.ops.aten.index_put(x, [*[None] * dim, mask], values, add)


UNTRUSTED_META.update((aten.nonzero.default, aten.masked_select.default, aten.repeat_interleave.Tensor))


def _is_mask(index: Operand | torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def any_mask(indices: Sequence[Operand | None]) -> bool:
    return any(map(_is_mask, indices))


def check_values(shape: Sequence[int], wanted: Sequence[int]) -> None:
    padded = [1] * len(shape) + list(wanted)
    if any(size not in (1, full) for size, full in zip(reversed(shape), reversed(padded))):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(shape)} cannot be broadcast to indexing result of "
            f"shape {list(wanted)}"
        )


def _in_rows(layout: Layout, dims: range) -> tuple[Layout, int]:
    """A layout in which the workers' parts of `dims` follow one another, and the one dimension that it splits."""
    lead = next((dim for dim in dims if layout.shape[dim] > 1), dims[0])
    return funnelled(layout, lead, dims), lead


def _counted(layout: Layout, lead: int, counts: Sequence[int]) -> Split:
    axes = layout.splits[lead].axes
    by_part = {index_along(layout.mesh, rank, axes): count for rank, count in enumerate(counts)}
    return Split.of_lengths(axes, (by_part[part] for part in sorted(by_part)))


_Around = tuple[Sequence[Split], Sequence[Split]]


def _found(
    kernel: Callable[..., Found], x: Tensor, lead: int, around: _Around, dtype: torch.dtype, *args: object
) -> torch.Tensor:
    """A tensor with a dimension of whatever length the workers report, between the splits `around` it."""
    layout = reduced_layout(x)
    kept, counts = spmd.keep_and_collect(kernel, layout.mesh, x, *args)
    result = layout.with_splits([*around[0], _counted(layout, lead, counts), *around[1]])
    return spmd.adopt(kept, [spec_of(kept.pool, result, dtype)])[0]


def _starts(layout: Layout, dim: int) -> PerRank:
    return PerRank([box[dim][0][0] if box[dim] else 0 for box in layout.boxes])


@rule(aten.nonzero.default)
def _nonzero(call: Call, x: Operand) -> Composite | None:
    def places(x: torch.Tensor) -> torch.Tensor:
        layout, lead = _in_rows(reduced_layout(x), range(x.ndim))
        mask = placed(x if x.dtype == torch.bool else x != 0, layout)
        around = ((), [Split.whole(x.ndim)])
        return _found(local_nonzero, mask, lead, around, torch.int64, lead, _starts(layout, lead))

    return Composite(places) if x.is_split() else None


@rule(aten.repeat_interleave.Tensor)
def _repeat_interleave(call: Call, repeats: Operand, output_size: int | None = None) -> Composite | None:
    def owners(repeats: torch.Tensor, **options: object) -> torch.Tensor:
        layout = reduced_layout(repeats).ordered()
        repeats, starts = placed(repeats, layout), _starts(layout, 0)
        result = _found(local_repeat_interleave, repeats, 0, ([], []), repeats.dtype, starts)
        if output_size not in (None, len(result)):
            raise RuntimeError(
                f"repeat_interleave: output_size is {output_size}, but the repeats add up to {len(result)}"
            )
        return result

    return Composite(owners) if repeats.ndim == 1 and repeats.is_split() else None


def _as_integers(x: torch.Tensor, indices: Indices) -> list[torch.Tensor | None]:
    result: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            _check_mask(x, index, len(result))
            result += index.nonzero().unbind(1)
        else:
            result.append(index)
    return result


def _check_mask(x: torch.Tensor, mask: torch.Tensor, dim: int) -> None:
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(x.shape)} at index {dim}"
        )


def _only_mask(x: torch.Tensor, indices: Indices) -> tuple[torch.Tensor, range] | None:
    """The mask and the dimensions that it covers, if there is no other index."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) > 1 or not given[0][1].ndim:
        return None
    dim, mask = given[0]
    _check_mask(x, mask, dim)
    return mask.bool(), range(dim, dim + mask.ndim)


def _replaced(layout: Layout, dims: range, *splits: Split) -> Layout:
    return layout.with_splits([*layout.splits[: dims.start], *splits, *layout.splits[dims.stop :]])


def _lined_up(x: torch.Tensor, mask: torch.Tensor, dims: range) -> tuple[Tensor, Tensor, int]:
    """`x` and the mask in rows, split as `x` is, or as the mask is if `x` is whole."""
    x = beside(x, mask)
    layout, theirs = reduced_layout(x), reduced_layout(beside(mask, x))
    if not layout.split_axes and theirs.mesh is layout.mesh:
        layout = _replaced(layout, dims, *theirs.splits)
    layout, lead = _in_rows(layout, dims)
    return placed(x, layout), placed(mask, layout.with_splits(layout.splits[dims.start : dims.stop])), lead


def _known_rows(x: torch.Tensor, mask: torch.Tensor, dims: range) -> Indices:
    """A plain mask that picks an expert's tokens, as an index into the flattened `dims`. Nobody waits for a count."""
    if isinstance(x, Tensor) and not isinstance(mask, Tensor) and expert_axes(reduced_layout(x), dims[0]):
        return [*[None] * dims[0], mask.flatten().nonzero()[:, 0]]
    return []


def read_masked(x: torch.Tensor, indices: Indices) -> torch.Tensor:
    if (only := _only_mask(x, indices)) is None:
        return aten.index(x, _as_integers(x, indices))
    mask, dims = only
    if picks := _known_rows(x, mask, dims):
        return aten.index(x.flatten(dims[0], dims[-1]), picks)
    x, mask, lead = _lined_up(x, mask, dims)
    splits = reduced_layout(x).splits
    around = (splits[: dims.start], splits[dims.stop :])
    return _found(local_select, x, lead, around, x.dtype, mask, dims.start)


def put_masked(x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool) -> torch.Tensor:
    if (only := _only_mask(x, indices)) is None:
        return aten.index_put(x, _as_integers(x, indices), values, accumulate)
    mask, dims = only
    after = x.ndim - dims.stop
    if values.ndim <= after or values.numel() == 1:
        # Every chosen element gets the same, so nobody needs to count.
        values = values.reshape(()).to(x.dtype) if values.numel() == 1 else values
        check_values(values.shape, x.shape[dims.stop :])
        return torch.where(mask[(..., *[None] * after)], x + values if accumulate else values, x)
    if picks := _known_rows(x, mask, dims):
        return aten.index_put(x.flatten(dims[0], dims[-1]), picks, values, accumulate).view(x.shape)
    x, mask, lead = _lined_up(x, mask, dims)
    layout = reduced_layout(x)
    split = _counted(layout, lead, spmd.collect(count_true, layout.mesh, mask).result())
    chosen = _replaced(layout, dims, split)
    check_values(values.shape, chosen.shape)
    values = placed(values.reshape(values.shape[-len(chosen.shape) :]).expand(chosen.shape), chosen)
    arguments = (x, mask, dims.start, values, accumulate)
    return spmd.launch(local_put, layout.mesh, *arguments, outputs=[(layout, x.dtype)])[0]


def put_masked_(x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool) -> torch.Tensor:
    return x.copy_(put_masked(x, indices, values, accumulate))


def _broadcast(x: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"expected a mask of dtype torch.bool, but got {mask.dtype}")
    return torch.broadcast_tensors(*torch.atleast_1d(x, mask))


@composite(aten.masked_select.default)
def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = _broadcast(x, mask)
    return read_masked(x, [mask])


@composite(aten.masked_scatter.default)
def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    shape = torch.broadcast_shapes(x.shape, mask.shape)
    x, mask = _broadcast(beside(x, mask, source), mask)
    count = int(mask.sum())
    if count > source.numel():
        raise RuntimeError("Number of elements of source < number of ones in mask")
    return put_masked(x, [mask], source.flatten()[:count], False).view(shape)


@composite(aten.masked_scatter_backward.default)
def _masked_scatter_backward(
    gradient: torch.Tensor, mask: torch.Tensor, shape: Sequence[int]
) -> torch.Tensor:
    used = gradient.masked_select(mask)
    return torch.cat([used, used.new_zeros(torch.Size(shape).numel() - len(used))]).view(shape)


@rule(aten.nonzero_static.default)
def _nonzero_static(call: Call, x: Operand, size: int, fill_value: int = -1) -> Composite | None:
    def padded(x: torch.Tensor, **options: object) -> torch.Tensor:
        found = x.nonzero()[:size]
        return torch.cat([found, found.new_full((size - len(found), x.ndim), fill_value)])

    return Composite(padded) if x.is_split() else None
