"""Carries a write through a view over to its storage, and from there to every other view."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onemesh.layout.strides import extent, may_overlap
from onemesh.runtime.protocol.commands import Input, Taint
from onemesh.runtime.protocol.plans import Steps
from onemesh.runtime.worker.values import memory_of
from onemesh.sharding.op_table import Op
from onemesh.tensors.storage import Node, Storage, View, reduce_pending
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.transfers import move
from onemesh.tensors.values import Value, run_plan


def restore(base: torch.Tensor, reshaped: torch.Tensor) -> None:
    """Carry a write to a reshaped piece over to its base, if the reshape had to copy."""
    if memory_of(base) != memory_of(reshaped):
        base.copy_(reshaped.reshape(base.shape))


# Set by `ops/shape/strided.py`, since it is written in ops.
reroute: Callable[[Sequence[View]], None] | None = None


def plain_storages(tensors: Sequence[Tensor], places: Sequence[int]) -> list[Storage] | None:
    """The storages of the written tensors, if nothing is to be carried over and no operand can overlap them."""
    nodes: list[Any] = [tensors[place]._node for place in places]
    if len(nodes) > 1:  # No list is checked for overlap.
        return nodes if set(map(type, nodes)) == {Storage} else None
    node = nodes[0]
    if type(node) is not Storage:
        return None
    for other in tensors:
        if type(other._node) is not Storage and other._node.storage is node:
            return None
    return nodes


def prepare(nodes: Sequence[Node | None]) -> bool:
    """Before a write: make sure that it can reach the storage. Says whether that changed any layout."""
    views = [node for node in nodes if isinstance(node, View)]
    if not views:
        return False
    if pending := [view for view in views if view.storage.value.spec.layout.partial]:
        reduce_pending(pending, [None] * len(pending))
    if stranded := [view for view in views if not _leads_back(view)]:
        assert reroute is not None
        reroute(stranded)
    return bool(pending or stranded)


def _leads_back(node: Node) -> bool:
    """Whether each copy on the way from the storage holds its parent's elements once each, as they are stored."""
    node.current()
    while isinstance(node, View):
        if node.moved or node.may_copy:
            spec = node.parent.value.spec  # type: ignore[union-attr]
            halos = node.moved and not isinstance(node.moved, Value)
            if halos or spec.bits or may_overlap(spec.shape, spec.strides):
                return False
        node = node.parent
    return True


def overlapping(written: Tensor, tensors: Sequence[torch.Tensor], op: Op) -> list[int]:
    """The places of operands that a write would change while they are read.

    It raises where torch does: where both are dense, so that the overlap is certain.
    """
    places, node = [], written._node
    for place, other in enumerate(tensors):
        if isinstance(other, Tensor) and other._node.storage is node.storage and other._node is not node:
            (low, high), (start, stop) = byte_range(written), byte_range(other)
            same = (low, high) == (start, stop) and _steps(written) == _steps(other)
            if not same and max(low, start) < min(high, stop):
                checked = torch.Tag.pointwise in op.tags or op.name == "aten.copy_.default"
                if checked and _is_dense(written) and _is_dense(other):
                    raise RuntimeError(
                        "unsupported operation: some elements of the input tensor and the written-to tensor "
                        "refer to a single memory location. Please clone() the tensor before performing the "
                        "operation."
                    )
                places.append(place)
    return places


def byte_range(x: torch.Tensor) -> tuple[int, int]:
    start = int(x.storage_offset())
    return start * x.itemsize, (start + extent(x.shape, x.stride())) * x.itemsize


def covers(x: Tensor) -> bool:
    """Whether a write to `x` reaches every element of its storage."""
    return x.nbytes == x._node.storage.value.spec.nbytes and not may_overlap(tuple(x.shape), x.stride())


def _steps(x: torch.Tensor) -> list[int]:
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1]


def _is_dense(x: torch.Tensor) -> bool:
    return extent(x.shape, x.stride()) == x.numel() and not may_overlap(tuple(x.shape), x.stride())


@contextlib.contextmanager
def writing(nodes: Sequence[Node]) -> Iterator[None]:
    """If Ctrl-C comes between a write and its `finish`, no view and no gathered copy is left with the old values."""
    try:
        yield
    except BaseException:
        for node in nodes:
            Storage.drop_views(node.storage)
        raise


def finish(nodes: Sequence[Node]) -> None:
    """After a write to these nodes' current pieces."""
    for node in nodes:
        while isinstance(node, View):
            assert node.value is not None
            parent = node.parent.current()
            base = node.moved or parent
            if node.may_copy:
                _run(restore, base, node.value)
            elif base is not node.value:
                base.pool.stream.emit(Taint(base.mask, node.value.handle, base.handle))
            if node.moved:
                overwrite(parent, node.moved)
            node = node.parent
    for node in nodes:
        node.storage.written()


def overwrite(target: Value, source: Value) -> None:
    layout = target.spec.layout
    _run("aten.copy_.default", target, source if source.spec.layout.holds(layout) else move(source, layout))


def _run(function: object, target: Value, source: Value) -> None:
    mesh, call = target.spec.layout.mesh, (function, (Input(0), Input(1)), dict[str, object]())
    run_plan(
        (function, mesh), lambda: Steps("a write through a view", mesh, call, writes=(0,)), [target, source]
    )
