"""Sorting, order statistics, searching and histograms. Rows are sorted where they lie; a lone row, by all workers.

The kernels, which workers run, come first; the rules follow.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.layout.batches import expert_axes
from onemesh.layout.layout import Layout
from onemesh.layout.placements import Shard
from onemesh.layout.spans import Box
from onemesh.ops.reductions.reductions import Answer, Dims, Pair, crosses, reduction
from onemesh.ops.registry import define, dims_of, rule
from onemesh.ops.results import blank
from onemesh.ops.shares import beside, indices, placed, positions, reduced_layout, summarised
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import UNTRUSTED_META, aten
from onemesh.tensors import spmd

_INT64 = torch.iinfo(torch.int64)


def local_topk(x: torch.Tensor, box: Box, dims: Dims, k: int, largest: bool) -> Pair:
    values, places = x.topk(min(k, x.shape[dims[0]]), dims[0], largest)
    return values, indices(box[dims[0]], x.device)[places]


def histogram(x: torch.Tensor, edges: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    return torch.histogram(x, edges, weight=weight)[0]


def parallel_sort(
    comm: Communicator, x: torch.Tensor, lengths: Sequence[int], descending: bool
) -> list[torch.Tensor]:
    """This worker's part of the sorted values and of their indices. Each element is sent at most once."""
    edges = [0, *itertools.accumulate(lengths)]
    keys, order = _keys(x, descending).sort(stable=True)
    constant = devices.get(x.device).constant
    cuts = _cuts(comm, keys, constant(edges[1:-1], torch.int64))
    ends = constant(lengths, torch.int64)[:, None]
    counts = cuts.diff(prepend=torch.zeros_like(ends), append=ends)  # by sender and receiver
    sent, received = counts[comm.rank].tolist(), counts[:, comm.rank].tolist()
    results = []
    for mine in (x[order], order + edges[comm.rank]):
        results.append(torch.empty_like(mine))
        comm.all_to_all(results[-1].split(received), mine.split(sent))
    order = _keys(results[0], descending).argsort(stable=True)
    return [result[order] for result in results]


def _keys(x: torch.Tensor, descending: bool) -> torch.Tensor:
    """Integers in the order of `torch.sort`: NaN is greatest, and the two zeros are equal."""
    if x.is_floating_point():
        bits = (x.double() + 0.0).view(torch.int64)
        keys = torch.where(bits < 0, bits ^ _INT64.max, bits).masked_fill_(x.isnan(), _INT64.max)
    else:
        keys = x.long() ^ _INT64.min if x.dtype == torch.uint64 else x.long()
    return ~keys if descending else keys


def _cuts(comm: Communicator, keys: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """For each worker and each of `places`: how many of its sorted keys come before that global place."""
    found = torch.full_like(places, _INT64.min)[:, None]
    digits = torch.arange(256, device=keys.device)
    # The key at each place, a byte at a time from the top.
    for shift in range(56, -8, -8):
        candidates = found + (digits << shift)
        below = torch.searchsorted(keys, candidates)
        comm.all_reduce(below)
        found = candidates.gather(1, (below <= places[:, None]).sum(1, keepdim=True) - 1)
    bounds = torch.stack([torch.searchsorted(keys, found[:, 0], right=right) for right in (False, True)])
    everyone = bounds.new_empty((comm.size, *bounds.shape))
    comm.all_gather(everyone.view(-1), bounds.view(-1))
    below, equal = everyone[:, 0], everyone[:, 1] - everyone[:, 0]
    # Of equal keys, those of lower ranks come first.
    wanted = places - below.sum(0) - (equal.cumsum(0) - equal)
    return below + wanted.clamp_(min=0).minimum(equal)


def _is_lone_row(x: Operand, dims: Dims) -> bool:
    """Whether the elements to order are all that there is, and lie on several workers."""
    others = (size for dim, size in enumerate(x.shape) if dim not in dims)
    return crosses(x, dims) and all(size == 1 for size in others) and not x.dtype.is_complex


def _sorted(x: torch.Tensor, descending: bool = False) -> Sequence[torch.Tensor]:
    """The values and indices of the flattened tensor's stable sort."""
    mesh = reduced_layout(x).mesh
    layout = Layout.of(mesh, [x.numel()], [Shard(0)] * mesh.ndim)
    lengths = [shape[0] for shape in layout.local_shapes]
    outputs = [(layout, x.dtype), (layout, torch.int64)]
    return spmd.launch(parallel_sort, mesh, placed(x.flatten(), layout), lengths, descending, outputs=outputs)


def _by_rows(call: Call, x: Operand, dims: Dims) -> Factors:
    labels = [None if dim in dims else dim for dim in range(x.ndim)]
    return Factors({x: labels}, [labels] * 2)


@rule([aten.sort.default, aten.sort.stable])
def _sort(call: Call, x: Operand, *args: object, **kwargs: object) -> Answer:
    dims, descending = dims_of(x.ndim, call.argument("dim")), call.argument("descending")
    if x.ndim == 1 and expert_axes(x.layout, 0) and not x.dtype.is_floating_point:
        # The experts that tokens have chosen. Every worker needs their whole order: see `ops/indexing/rows.py`.
        return Factors({x: [None]}, [[None]] * 2, small=True)
    if _is_lone_row(x, dims):
        return Composite(lambda x, *args, **kwargs: [part.view(x.shape) for part in _sorted(x, descending)])
    return _by_rows(call, x, dims)


@rule(aten.topk.default)
def _topk(call: Call, x: Operand, k: int, dim: int, largest: bool, ordered: bool) -> Answer:
    dims, shape = dims_of(x.ndim, dim), call.outputs[0].shape

    def among_candidates(x: torch.Tensor, *args: object) -> Pair:
        values, places = summarised(x, local_topk, dims, (x.dtype, torch.int64), k, largest, most=k)
        values, chosen = values.topk(k, dim, largest)
        return values, places.gather(dim, chosen)

    if crosses(x, dims) and 0 < k * x.layout.splits[dim].count <= x.shape[dim]:
        return Composite(among_candidates)
    if _is_lone_row(x, dims):
        return Composite(lambda x, *args: [part[:k].view(shape) for part in _sorted(x, largest)])
    return _by_rows(call, x, dims)


@rule([aten.kthvalue.default, aten.median, aten.nanmedian, aten.mode.default])
def _order_statistic(call: Call, x: Operand, *args: object) -> Answer:
    along = "dim" in call.op.names
    dims, name = dims_of(x.ndim, call.argument("dim") if along else None), call.op.name
    shape = call.outputs[0].shape
    if not _is_lone_row(x, dims) or "mode" in name:
        return reduction(call, x, dims, along and call.argument("keepdim"), None)

    def statistic(x: torch.Tensor, *rest: object) -> torch.Tensor | Pair:
        if "kthvalue" in name:
            place = torch.tensor(call.argument("k") - 1)
        else:
            numbers = (x == x).sum()
            place = (numbers - 1).clamp(min=0) // 2
            if "nanmedian" not in name:
                place = torch.where(numbers < x.numel(), numbers, place)  # the first NaN
        value, index = (part.index_select(0, place).view(shape) for part in _sorted(x))
        return (value, index) if along else value

    return Composite(statistic)


@rule([aten.searchsorted.Tensor, aten.searchsorted.Scalar, aten.bucketize.Tensor, aten.bucketize.Scalar])
def _search(call: Call, *args: object, **options: object) -> Answer:
    """A place in a sorted row is a count of the entries before it, so the workers' places add up."""
    row = call.argument("boundaries" if "bucketize" in call.op.name else "sorted_sequence")
    if options.get("sorter") is not None:

        def in_order(row: torch.Tensor, values: Any, sorter: torch.Tensor, **options: Any) -> torch.Tensor:
            return torch.searchsorted(row.gather(-1, sorter), values, **options)

        return Composite(in_order)
    labels = range(call.result.ndim)
    return Factors({row: [*labels[: row.ndim - 1], "row"], call.argument("self"): labels}, [labels])


@rule(aten.isin)
def _isin(
    call: Call, elements: Operand | float, tests: Operand | float, *, invert: bool = False, **options: object
) -> Factors:
    labels = range(call.result.ndim)
    others = [("test", dim) for dim in range(getattr(tests, "ndim", 0))]
    return Factors({elements: labels, tests: others}, [labels], reduce="min" if invert else "max")


def _runs(x: torch.Tensor, inverse: bool, counts: bool) -> tuple[torch.Tensor, ...]:
    """`unique_consecutive` of a vector."""
    starts = torch.ones_like(x, dtype=torch.bool)
    starts[1:] = x[1:] != x[:-1]
    nothing = x.new_empty(0, dtype=torch.int64)
    lengths = nothing.clone()
    if counts:
        places = positions(x, 0)[starts]
        lengths = torch.cat([places[1:], torch.tensor([len(x)])]) - places
    return x[starts], starts.cumsum(0) - 1 if inverse else nothing, lengths


# Their shapes depend on the data.
_UNIQUE = (aten._unique2.default, aten.unique_consecutive.default)
UNTRUSTED_META.update((*_UNIQUE, aten.bincount.default))


@rule(list(_UNIQUE))
def _unique(call: Call, x: Operand, *args: object) -> Composite | None:
    inverse, counts = call.argument("return_inverse"), call.argument("return_counts")
    adjacent = call.op.func is aten.unique_consecutive.default
    if not _is_lone_row(x, list(range(x.ndim))) or (adjacent and call.argument("dim") is not None):
        return None

    def unique(x: torch.Tensor, *args: object) -> tuple[torch.Tensor, ...]:
        row, order = (x.flatten(), None) if adjacent else _sorted(x)
        values, places, lengths = _runs(row, inverse, counts)
        if inverse:
            places = places if order is None else torch.empty_like(places).scatter_(0, order, places)
            places = places.view(x.shape)
        return values, places, lengths

    return Composite(unique)


@rule(aten.bincount.default)
def _bincount(call: Call, x: Operand, weights: Operand | None, least: int) -> Composite | None:
    whole_numbers = not (x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool)
    if not (whole_numbers and x.ndim == 1 and x.numel() and least >= 0) or (weights or x).shape != x.shape:
        return None

    def count(x: torch.Tensor, weights: torch.Tensor | None, least: int) -> torch.Tensor:
        low, high = torch.stack(x.aminmax()).tolist()
        if low < 0:
            raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
        if weights is None:
            weights = torch.ones_like(x, dtype=torch.int64)
        elif weights.dtype != torch.float32:
            weights = weights.double()
        bins = beside(weights, x).new_zeros(max(high + 1, least))
        return bins.index_add(0, x.long(), weights)

    return Composite(count)


@rule(aten.histc.default)
def _histc(call: Call, x: Operand, bins: int, low: float, high: float) -> Answer:
    labels = range(x.ndim)
    if low != high or not crosses(x, list(labels)):
        return Factors({x: labels}, [[None]], labels if low == high else ())

    def over_its_range(x: torch.Tensor, *args: object) -> torch.Tensor:
        low, high = torch.stack(x.aminmax()).tolist()
        return x.histc(bins, low - (low == high), high + (low == high))

    return Composite(over_its_range)


def _counts_rule(call: Call, x: Operand, edges: Operand, weight: Operand | None) -> Factors:
    call.result = blank([edges.shape[0] - 1], x.dtype)
    return Factors({x: range(x.ndim), weight: range(x.ndim)}, [[None]], small=True)


_counts = define(histogram, _counts_rule, needs="aten.histogram.bins_tensor")


@rule([aten.histogram.bins_tensor, aten.histogram.bin_ct])
def _histogram(
    call: Call, x: Operand, bins: Operand | int, weight: Operand | None = None, **options: object
) -> Composite | None:
    def over_its_edges(
        x: torch.Tensor, bins: Any, weight: torch.Tensor | None = None, density: bool = False, **options: Any
    ) -> Pair:
        # The extremes alone have the same edges, and meet torch's checks of the arguments.
        extremes = torch.stack(x.aminmax()).detach().cpu()
        bins = bins.detach().cpu() if torch.is_tensor(bins) else bins
        edges = torch.histogram(extremes, bins, **options)[1]
        counts = _counts(x, edges, weight)
        return counts / counts.sum() / edges.diff() if density else counts, beside(edges, x)

    fits = weight is None or (weight.shape, weight.dtype) == (x.shape, x.dtype)
    return Composite(over_its_edges) if fits and crosses(x, range(x.ndim)) else None
