"""`gather`, `scatter`, `x[index]` and the like. Their kernels are in `lookup.py` and `rows.py`.

Where the indexed dimension is split, each worker serves the indices that it holds: what it reads is `Partial`,
and what it writes stays in its piece. Only indices and values move.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from onemesh.ops.indexing import lookup, masks, rows
from onemesh.ops.registry import composite, dims_of, rule
from onemesh.runtime.protocol.commands import Scalar
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Labels, Place, aligned
from onemesh.sharding.op_table import aten, base_name, sibling

Answer = Factors | Local | Composite | None
Indices = Sequence[Operand | None]
Source = Operand | Scalar  # what is written: a tensor, or one number
# The kernel for a worker that holds only a range of the indexed dimension.
RangeKernel = Callable[[lookup.Held], Kernel]


def _holds_all(place: Place, label: Hashable, size: int) -> bool:
    return not size or place.spans[label] == ((0, size),)


def _along(x: Operand, dim: int, label: Hashable) -> list[Hashable]:
    return [label if d == dim else d for d in range(x.ndim)]


def _in_range(call: Call, size: int, local: RangeKernel) -> Callable[[Place], Kernel]:
    """The op itself where a worker has all of the indexed factor "v", and otherwise `local` of its range."""
    return lambda place: call.kernel() if _holds_all(place, "v", size) else local((place.start("v"), size))


def _read(
    call: Call, read: Callable[..., Tensor], x: Operand, dim: int, index: Operand, labels: Labels
) -> Factors:
    kernel = _in_range(call, x.shape[dim], lambda held: Kernel(read, x, dim, index, held))
    inputs = {x: _along(x, dim, "v"), index: labels}
    return Factors(inputs, [_along(x, dim, "i")], ordered={"v"}, kernel=kernel)


def _cut_to(x: Tensor, index: Tensor, but: int | None = None) -> Tensor:
    """`gather` and `scatter` use only as much of each dimension as the index has."""
    for dim, size in enumerate(index.shape):
        x = x if dim == but or size == x.shape[dim] else x.narrow(dim, 0, size)
    return x


def _is_larger(x: Operand, index: Operand, but: int | None = None) -> bool:
    return any(a != b and dim != but for dim, (a, b) in enumerate(zip(x.shape, index.shape)))


@rule(aten.gather.default)
def _gather(call: Call, x: Operand, dim: int, index: Operand, **options: object) -> Answer:
    if not call.result.numel():
        return Composite(lambda x, dim, index, **options: torch.empty_like(index, dtype=x.dtype))
    if not (x.ndim and index.ndim):
        return None
    dim %= x.ndim
    if _is_larger(x, index, dim):
        return Composite(lambda x, _, index, **options: _cut_to(x, index, dim).gather(dim, index))
    return _read(call, lookup.gather, x, dim, index, _along(x, dim, "i"))


@rule(aten.index_select.default)
def _index_select(call: Call, x: Operand, dim: int, index: Operand) -> Answer:
    if not call.result.ndim or index.dtype not in (torch.int32, torch.int64):
        return None
    dim %= x.ndim
    if exchange := rows.reading(call, x, dim, index, False):
        return exchange
    return _read(call, lookup.index_select, x, dim, index, "i"[: index.ndim])


def _summed_apart(call: Call, x: Operand, source: Source) -> Composite | None:
    """Many split values, added to a small whole tensor: each worker adds its own, and only the sums move."""
    many = isinstance(source, Operand) and source.is_split() and source.numel() > x.numel()
    if not (call.written and many and not x.is_split()):
        return None
    functional = sibling(call.op.func, base_name(call.op.func).removesuffix("_"))
    return Composite(lambda x, *args, **kwargs: x.copy_(functional(x, *args, **kwargs)))


def _write(
    call: Call, x: Operand, dim: int, source: Source, given: dict[Source, Labels], local: RangeKernel
) -> Answer:
    """`given` has the factors of index and source. Only sums let workers share the indices "i"."""
    adds = "_add" in call.op.name
    if adds and (apart := _summed_apart(call, x, source)):
        return apart
    labels, kernel = _along(x, dim, "v"), _in_range(call, x.shape[dim], local)
    return Factors({x: labels, **given}, [labels], () if adds else "i", {"v"}, addends=[x], kernel=kernel)


@rule([aten.scatter, aten.scatter_add, aten.scatter_reduce], free=True)
@rule([aten.scatter_, aten.scatter_add_, aten.scatter_reduce_], free=True)
def _scatter(
    call: Call, x: Operand, dim: int, index: Operand, source: Source, *args: object, **kwargs: object
) -> Answer:
    call.result  # noqa: B018 - checks the arguments
    if not index.numel():
        return Composite(lambda x, *args, **kwargs: x if call.written else x.clone())
    if not (x.ndim and index.ndim and getattr(source, "ndim", 1)):
        return None
    dim %= x.ndim
    if _is_larger(x, index, dim) or (isinstance(source, Operand) and _is_larger(source, index)):
        op = call.op.func
        in_place = op if call.written else sibling(op, base_name(op) + "_")

        def into_part(
            x: Tensor, _: int, index: Tensor, source: object, *args: object, **kwargs: object
        ) -> Tensor:
            x = x if call.written else x.clone()
            source = _cut_to(source, index) if torch.is_tensor(source) else source
            in_place(_cut_to(x, index, dim), dim, index, source, *args, **kwargs)
            return x

        return Composite(into_part)

    def local(held: lookup.Held) -> Kernel:
        arguments = (x, dim, index, source, *args)
        return Kernel(lookup.scatter, call.op.function, held, bool(call.written), *arguments, **kwargs)

    given = _along(x, dim, "i")
    return _write(call, x, dim, source, {index: given, source: given}, local)


@rule([aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce], free=True)
@rule([aten.index_add_, aten.index_copy_, aten.index_fill_, aten.index_reduce_], free=True)
def _write_slices(
    call: Call, x: Operand, dim: int, index: Operand, source: Source, *args: object, **kwargs: object
) -> Answer:
    dims, fills = dims_of(x.ndim, dim), "fill" in call.op.name
    # The meta kernels let some wrong arguments pass: workers word those errors.
    if not dims or index.ndim > 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    dim = dims[0]
    shape = tuple(index.numel() if d == dim else n for d, n in enumerate(x.shape))
    if not fills and isinstance(source, Operand) and source.shape != shape:
        return None
    adds = "_add" in call.op.name
    if isinstance(source, Operand) and (adds or "_copy" in call.op.name):
        scale = kwargs.get("alpha", 1) if adds else None
        if exchange := rows.writing(call, x, dim, index, source, False, scale):
            return exchange

    def local(held: lookup.Held) -> Kernel:
        arguments = (x, dim, index, source, *args)
        if "reduce" in call.op.name:
            return Kernel(lookup.scatter, call.op.function, held, bool(call.written), *arguments, **kwargs)
        return Kernel(lookup.write_slices, call.op.function, held, *arguments, **kwargs)

    labels = [] if fills else _along(x, dim, "i")
    return _write(call, x, dim, source, {index: "i"[: index.ndim], source: labels}, local)


class _Indexed:
    """The factors of `x[indices]`, for integer indices. `x`'s are its dimensions."""

    def __init__(self, x: Operand, indices: Indices) -> None:
        metas = [index and index.meta() for index in indices]
        self.shape = aten.index(x.meta(), metas).shape
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        self.x, self.dims = x, list(given)
        self.own = [("index", dim) for dim in range(max(index.ndim for index in given.values()))]
        # The indices' dimensions take the place of those that they index if these are neighbours, or else lead.
        self.before = self.dims[0] if self.dims[-1] - self.dims[0] < len(given) else 0
        rest = [dim for dim in range(x.ndim) if dim not in given]
        self.result = [*rest[: self.before], *self.own, *rest[self.before :]]
        self.inputs = {x: range(x.ndim), **{i: aligned(i.ndim, self.own) for i in given.values()}}

    def held(self, place: Place) -> list[lookup.Held] | None:
        if all(_holds_all(place, dim, self.x.shape[dim]) for dim in self.dims):
            return None
        return [(place.start(dim), size) for dim, size in enumerate(self.x.shape)]


@rule([aten.index.Tensor, aten._unsafe_index.Tensor])
def _index(call: Call, x: Operand, indices: Indices) -> Answer:
    if masks.any_mask(indices):
        return Composite(masks.read_masked)
    indexed = _Indexed(x, indices)
    (dim, index), *more = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    if not more and (exchange := rows.reading(call, x, dim, index, True)):
        return exchange

    def kernel(place: Place) -> Kernel:
        held = indexed.held(place)
        return Kernel(lookup.index_tensor, x, indices, held, indexed.before) if held else call.kernel()

    return Factors(indexed.inputs, [indexed.result], ordered=indexed.dims, kernel=kernel)


@rule([aten.index_put.default, aten.index_put_.default])
def _index_put(call: Call, x: Operand, indices: Indices, values: Operand, accumulate: bool) -> Answer:
    given = [index for index in indices if index is not None]
    fills = len(given) == 1 and masks.any_mask(given) and values.numel() == 1 and not accumulate
    if values.dtype != x.dtype and not fills:
        raise RuntimeError(
            f"Index put requires the source and destination dtypes match, got {x.dtype} for the destination and "
            f"{values.dtype} for the source."
        )
    if masks.any_mask(indices):
        return Composite(masks.put_masked_ if call.written else masks.put_masked)
    indexed = _Indexed(x, indices)
    masks.check_values(values.shape, indexed.shape)
    if len(given) == 1 and values.shape == indexed.shape:
        scale = 1 if accumulate else None
        if exchange := rows.writing(call, x, indexed.dims[0], given[0], values, True, scale):
            return exchange
    if accumulate and (apart := _summed_apart(call, x, values)):
        return apart

    def kernel(place: Place) -> Kernel:
        held = indexed.held(place)
        arguments = (x, indices, values, accumulate, held, indexed.before, bool(call.written))
        return Kernel(lookup.index_put, *arguments) if held else call.kernel()

    inputs = {**indexed.inputs, values: aligned(values.ndim, [None] * values.ndim + indexed.result)}
    whole = () if accumulate else indexed.own
    return Factors(inputs, [range(x.ndim)], whole, indexed.dims, addends=[x], kernel=kernel)


@composite(aten._index_put_impl_.default)
def _index_put_impl(
    x: Tensor, indices: lookup.Indices, values: Tensor, accumulate: bool, unsafe: bool
) -> Tensor:
    return aten.index_put_(x, indices, values, accumulate)


composite(aten._unsafe_index_put.default)(aten.index_put.default)


def _coordinates(index: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """An index into the flattened tensor, by dimension. One out of range leaves the first out of range."""
    found = []
    for size in reversed(shape[1:]):
        found.append(index % size)
        index = index // size
    return [index, *reversed(found)]


@rule(aten.take.default)
def _take(call: Call, x: Operand, index: Operand) -> Answer:
    if not (x.ndim and x.numel()) or index.dtype != torch.int64:
        return None
    return Composite(lambda x, index: aten.index(x, _coordinates(index, x.shape)))


@rule([aten.put.default, aten.put_.default])
def _put(call: Call, x: Operand, index: Operand, source: Operand, accumulate: bool) -> Answer:
    if not (x.ndim and x.numel()) or index.dtype != torch.int64 or index.numel() != source.numel():
        return None
    put = aten.index_put_ if call.written else aten.index_put

    def by_coordinates(x: Tensor, index: Tensor, source: Tensor, _: bool) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            # torch refuses, or warns, where `index_put` would not.
            torch.zeros(1).put_(torch.zeros(1, dtype=torch.int64), torch.zeros(1), accumulate)
        return put(x, _coordinates(index, x.shape), source.reshape(index.shape), accumulate)

    return Composite(by_coordinates)
