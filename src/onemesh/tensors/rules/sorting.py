"""Sorting, order statistics and searching. Rows are sorted where they lie; a lone row, by all workers."""

from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.placements import Shard
from onemesh.tensors import pieces
from onemesh.tensors.calls import Call, Composite, Operand
from onemesh.tensors.factors import Factors
from onemesh.tensors.ops import UNTRUSTED_META, aten
from onemesh.tensors.rules.reductions import crosses, reduction
from onemesh.tensors.rules.registry import define, dims_of, rule
from onemesh.tensors.rules.results import blank
from onemesh.tensors.rules.shares import beside, placed, positions, settled_layout, summarised
from onemesh.worker.kernels import sorting, summaries

Answer = Factors | Composite


def _is_lone_row(x: Operand, dims: list[int]) -> bool:
    """Whether the elements to order are all that there is, and lie on several workers."""
    others = (size for dim, size in enumerate(x.shape) if dim not in dims)
    return crosses(x, dims) and all(size == 1 for size in others) and not x.dtype.is_complex


def _sorted(x: torch.Tensor, descending: bool = False) -> list[Any]:
    """The values and indices of the flattened tensor's stable sort."""
    mesh = settled_layout(x).mesh
    layout = Layout.of(mesh, [x.numel()], [Shard(0)] * mesh.ndim)
    lengths = [shape[0] for shape in layout.local_shapes]
    outputs = [(layout, x.dtype), (layout, torch.int64)]
    return pieces.launch(
        sorting.sort, mesh, placed(x.flatten(), layout), lengths, descending, outputs=outputs
    )


def _by_rows(call: Call, x: Operand, dims: list[int]) -> Factors:
    labels = [None if dim in dims else dim for dim in range(x.ndim)]
    return Factors({x: labels}, [labels] * 2)


@rule([aten.sort.default, aten.sort.stable])
def _sort(call: Call, x: Operand, *args: Any, **kwargs: Any) -> Answer:
    dims, descending = dims_of(x.ndim, call.argument("dim")), call.argument("descending")
    if _is_lone_row(x, dims):
        return Composite(lambda x, *args, **kwargs: [part.view(x.shape) for part in _sorted(x, descending)])
    return _by_rows(call, x, dims)


@rule(aten.topk.default)
def _topk(call: Call, x: Operand, k: int, dim: int, largest: bool, ordered: bool) -> Answer:
    dims, shape = dims_of(x.ndim, dim), call.outputs[0].shape

    def among_candidates(x: torch.Tensor, *args: Any) -> Any:
        values, places = summarised(x, summaries.top, dims, (x.dtype, torch.int64), k, largest, most=k)
        values, chosen = values.topk(k, dim, largest)
        return values, places.gather(dim, chosen)

    if crosses(x, dims) and 0 < k * len(x.layout.splits[dim].parts) <= x.shape[dim]:
        return Composite(among_candidates)
    if _is_lone_row(x, dims):
        return Composite(lambda x, *args: [part[:k].view(shape) for part in _sorted(x, largest)])
    return _by_rows(call, x, dims)


@rule([aten.kthvalue.default, aten.median, aten.nanmedian, aten.mode.default])
def _order_statistic(call: Call, x: Operand, *args: Any) -> Answer:
    along = "dim" in call.op.names
    dims, name = dims_of(x.ndim, call.argument("dim") if along else None), call.op.name
    shape = call.outputs[0].shape
    if not _is_lone_row(x, dims) or "mode" in name:
        return reduction(call, x, dims, along and call.argument("keepdim"), None)

    def statistic(x: torch.Tensor, *rest: Any) -> Any:
        if "kthvalue" in name:
            place = torch.tensor(args[0] - 1)
        else:
            numbers = (x == x).sum()
            place = (numbers - 1).clamp(min=0) // 2
            if "nanmedian" not in name:
                place = torch.where(numbers < x.numel(), numbers, place)  # the first NaN
        value, index = (part.index_select(0, place).view(shape) for part in _sorted(x))
        return (value, index) if along else value

    return Composite(statistic)


@rule([aten.searchsorted.Tensor, aten.searchsorted.Scalar, aten.bucketize.Tensor, aten.bucketize.Scalar])
def _search(call: Call, first: Any, second: Any, **options: Any) -> Answer:
    """A place in a sorted row is a count of the entries before it, so the workers' places add up."""
    row, values = (second, first) if "bucketize" in call.op.name else (first, second)
    if options.get("sorter") is not None:

        def in_order(row: torch.Tensor, values: Any, sorter: torch.Tensor, **options: Any) -> torch.Tensor:
            return torch.searchsorted(row.gather(-1, sorter), values, **options)

        return Composite(in_order)
    labels = range(call.result.ndim)
    return Factors({row: [*labels[: row.ndim - 1], "row"], values: labels}, [labels])


@rule(aten.isin)
def _isin(call: Call, elements: Any, tests: Any, *, invert: bool = False, **options: Any) -> Factors:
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
def _unique(call: Call, x: Operand, *args: Any) -> Composite | None:
    inverse, counts = call.argument("return_inverse"), call.argument("return_counts")
    adjacent = call.op.func is aten.unique_consecutive.default
    if not _is_lone_row(x, list(range(x.ndim))) or (adjacent and call.argument("dim") is not None):
        return None

    def unique(x: torch.Tensor, *args: Any) -> Any:
        row, order = (x.flatten(), None) if adjacent else _sorted(x)
        values, places, lengths = _runs(row, inverse, counts)
        if inverse:
            places = places if adjacent else torch.empty_like(places).scatter_(0, order, places)  # type: ignore[arg-type]
            places = places.view(x.shape)
        return values, places, lengths

    return Composite(unique)


@rule(aten.bincount.default)
def _bincount(call: Call, x: Operand, weights: Operand | None, least: int) -> Composite | None:
    whole_numbers = not (x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool)
    if not (whole_numbers and x.ndim == 1 and x.numel() and least >= 0) or (weights or x).shape != x.shape:
        return None

    def count(x: torch.Tensor, weights: Any, least: int) -> torch.Tensor:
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

    def over_its_range(x: torch.Tensor, *args: Any) -> torch.Tensor:
        low, high = torch.stack(x.aminmax()).tolist()
        return x.histc(bins, low - (low == high), high + (low == high))

    return Composite(over_its_range)


def _counts_rule(call: Call, x: Operand, edges: Operand, weight: Operand | None) -> Factors:
    call.result = blank([edges.shape[0] - 1], x.dtype)
    return Factors({x: range(x.ndim), weight: range(x.ndim)}, [[None]], small=True)


_counts = define(summaries.histogram, _counts_rule, needs="aten.histogram.bins_tensor")


@rule([aten.histogram.bins_tensor, aten.histogram.bin_ct])
def _histogram(
    call: Call, x: Operand, bins: Any, weight: Operand | None = None, **options: Any
) -> Composite | None:
    def histogram(
        x: torch.Tensor, bins: Any, weight: Any = None, density: bool = False, **options: Any
    ) -> Any:
        # The extremes alone have the same edges, and meet torch's checks of the arguments.
        extremes = torch.stack(x.aminmax()).detach().cpu()
        bins = bins.detach().cpu() if torch.is_tensor(bins) else bins
        edges = torch.histogram(extremes, bins, **options)[1]
        counts = _counts(x, edges, weight)
        return counts / counts.sum() / edges.diff() if density else counts, beside(edges, x)

    fits = weight is None or (weight.shape, weight.dtype) == (x.shape, x.dtype)
    return Composite(histogram) if fits and crosses(x, range(x.ndim)) else None
