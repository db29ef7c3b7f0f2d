"""Moves between workers, uploads to them and fetches from them."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch

from onemesh.layout.batches import axes_named
from onemesh.layout.layout import Layout, Region
from onemesh.layout.mesh import count_along, mesh_mask
from onemesh.layout.moves import SHARED_FROM, plan_move
from onemesh.layout.spans import Box
from onemesh.layout.strides import dense_strides
from onemesh.runtime.controller import profiling
from onemesh.runtime.controller.answers import Future
from onemesh.runtime.protocol.commands import Fetch, Move, Upload
from onemesh.runtime.protocol.packing import pack, take
from onemesh.runtime.protocol.plans import Routes
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors import assembly
from onemesh.tensors.unset import Unset
from onemesh.tensors.values import Handle, SentPlan, Spec, Value, spec_of

T = TypeVar("T")


class _Move(NamedTuple):
    sent: SentPlan
    routes: Routes
    result: Spec | None  # None for a region, which is no tensor


def _in_layout(spec: Spec, layout: Layout) -> Spec:
    return spec_of(spec.pool, layout, spec.dtype, dense_strides(spec.shape, spec.strides))


def _plan(source: Spec, target: Layout | Region) -> _Move:
    source.pool.attach(source.layout.mesh)
    source.pool.attach(target.mesh)
    routes = Routes(plan_move(source.layout, target), source.strides, source.dtype)
    return _Move(
        SentPlan(source.pool, routes),
        routes,
        _in_layout(source, target) if isinstance(target, Layout) else None,
    )


def move_all(values: Sequence[Value], targets: Sequence[Layout | Region], share: bool = False) -> list[Any]:
    """Start copying values into other layouts; workers wait for each at its first use.

    With `share`, a piece that needs no change is not copied.
    """
    results: list[Handle] = []
    bundles: dict[Hashable, list[tuple[_Move, Value, Handle]]] = {}
    for index, (value, target) in enumerate(zip(values, targets)):
        pool, key = value.pool, (value.spec, target)
        plan: _Move = pool.plans.find(key) or pool.plans.add(key, _plan(*key))
        if type(value) is Unset and plan.result:
            results.append(Unset(plan.result, value.message))
            continue
        results.append(Value(plan.result) if plan.result else Handle(pool, plan.routes.ends[1]))
        if share:
            results[-1].share_memory(value.handle)
        bundles.setdefault(plan.routes.bundle or index, []).append((plan, value, results[-1]))
        for open_profile in profiling.active:
            open_profile.collectives.update(plan.routes.move.kinds)
    site = user_site()
    for bundle in bundles.values():
        sent = bundle[0][0].sent
        plans = [plan.sent.handle for plan, _, _ in bundle]
        inputs, outputs = [value.handle for _, value, _ in bundle], [result.handle for _, _, result in bundle]
        sent.pool.stream.emit(Move(sent.mask, plans, inputs, outputs, share, site))
    return results


def move(value: Value, target: Layout | Region) -> Any:
    if not value.mask & mesh_mask(target.mesh) and (shares := _in_shares(target, value.spec.dtype)):
        [value] = move_all([value], [shares])
    return move_all([value], [target])[0]


def _in_shares(target: Layout | Region, dtype: torch.dtype) -> Layout | None:
    """What all `tp` workers of another stage need crosses the network once: each gets a share, and they gather."""
    if not isinstance(target, Layout) or math.prod(target.largest_shape) * dtype.itemsize < SHARED_FROM:
        return None
    axes = tuple(axis for axis in axes_named(target.mesh, "tp") if axis not in target.split_axes)
    count = count_along(target.mesh, axes)
    dims = [dim for dim, split in enumerate(target.splits) if split.size >= count and not split.axes]
    if not (axes and dims) or target.partial:
        return None
    return target.with_split(dims[0], target.splits[dims[0]].over(target.mesh, axes))


def upload(tensor: torch.Tensor, spec: Spec, target: Layout | Region) -> Handle:
    """Send each worker its box of a plain tensor, as the tensor is now."""
    pool, mesh = spec.pool, target.mesh
    result = Value(spec) if target is spec.layout else Handle(pool, spec.mask)
    for box, mask in _holders(target):
        packed = pack(take(tensor, box), copy=True)
        pool.stream.emit(Upload(mask, result.handle, packed, spec.piece(packed.shape), mesh.device_type))
        pool.stream.carried(packed.data.size)
    return result


@functools.lru_cache(256)
def _holders(target: Layout | Region) -> list[tuple[Box, int]]:
    """Each distinct box, with the mask of the workers that get it."""
    if isinstance(target, Layout) and not target.split_axes:
        return [(target.box(0), mesh_mask(target.mesh))]
    masks: dict[Box, int] = {}
    for worker, box in zip(target.mesh.workers, target.boxes):
        masks[box] = masks.get(box, 0) | 1 << worker
    return list(masks.items())


def fetch(value: Value, convert: Callable[[torch.Tensor], T]) -> Future[T]:
    """`convert` of the whole of a value that has no pending reduction, as a plain tensor."""
    spec, layout = value.spec, value.spec.layout
    senders = assembly.senders(layout)[0]

    def assemble(pieces: list[bytearray | memoryview]) -> T:
        whole = torch.empty_strided(
            spec.shape, dense_strides(spec.shape, spec.strides), dtype=spec.dtype, device="cpu"
        )
        if not pieces:  # The planner's pool has no workers.
            return convert(whole.fill_(1))
        assembly.fill(whole, layout, pieces)
        return convert(whole)

    return value.pool.request(
        layout.mesh.workers,
        lambda request: [Fetch(value.mask, request, value.handle, senders, False)],
        assemble,
    )


def fetch_number(value: Value) -> Any:
    """`fetch` for one element, with no tensor at either end: training loops wait for this at every step."""
    layout = value.spec.layout
    sender, (rank,) = assembly.senders(layout)
    fields = (value.handle, sender, True)
    return value.pool.request(
        layout.mesh.workers, lambda request: [Fetch(value.mask, request, *fields)], itemgetter(rank)
    ).result()
