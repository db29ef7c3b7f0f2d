"""Pieces on the workers, and what the controller knows of them."""

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.strides import dense_strides
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import (
    Define,
    Forget,
    Free,
    Graph,
    Piece,
    Route,
    Step,
    alias_handle,
    mask_of,
)

# Past this many plans, as when every step has new shapes, the older half is dropped.
_MOST_PLANS = 8192


class Spec:
    """All of a tensor that a plan depends on. Equal specs are one object, so keys hash by identity."""

    __slots__ = (
        "__weakref__",
        "bits",
        "dtype",
        "gathered_on_use",
        "layout",
        "mask",
        "pool",
        "shape",
        "strides",
    )

    def __init__(
        self,
        pool: Pool,
        layout: Layout,
        strides: tuple[int, ...],
        dtype: torch.dtype,
        bits: int,
        gathered_on_use: bool,
    ):
        self.pool = pool
        self.layout = layout
        self.shape = layout.shape
        self.strides = strides
        self.dtype = dtype
        self.bits = bits  # lazy conjugation and negation
        self.gathered_on_use = gathered_on_use  # see `sharded_parameters`
        self.mask = mask_of(layout.mesh.workers)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def piece(self, shape: tuple[int, ...]) -> Piece:
        """A piece with its dimensions in the whole tensor's order in memory, which kernels may rely on."""
        return Piece(shape, dense_strides(shape, self.strides), self.dtype)


_specs: weakref.WeakValueDictionary[tuple[object, ...], Spec] = weakref.WeakValueDictionary()


def spec_of(
    pool: Pool,
    layout: Layout,
    dtype: torch.dtype,
    strides: Sequence[int] | None = None,
    bits: int = 0,
    gathered_on_use: bool = False,
) -> Spec:
    key = (
        pool,
        layout,
        dense_strides(layout.shape) if strides is None else tuple(strides),
        dtype,
        bits,
        gathered_on_use,
    )
    return _specs.get(key) or _specs.setdefault(key, Spec(*key))


class Handle:
    """Names something that workers hold for as long as this object lives."""

    __slots__ = ("handle", "mask", "pool")

    def __init__(self, pool: Pool, mask: int) -> None:
        self.pool, self.mask, self.handle = pool, mask, next(pool.handles)

    def share_memory(self, source: int) -> None:
        """Before any command names this: say that its pieces may be views of those that `source` names."""
        self.handle = alias_handle(self.handle, source)

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.pool.stream.append(Free(self.mask, self.handle))
        except (AttributeError, TypeError):  # Ctrl-C came before it was whole, or Python is exiting.
            pass


class Value(Handle):
    """One piece on each worker of a mesh."""

    __slots__ = ("spec",)

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.pool = pool = spec.pool
        self.mask = spec.mask
        self.handle = next(pool.handles)


class SentPlan(Handle):
    """Each worker's part of a plan, sent once."""

    __slots__ = ("__weakref__", "parts")

    def __init__(self, pool: Pool, parts: Mapping[int, Step | Route | Graph]) -> None:
        super().__init__(pool, mask_of(list(parts)))
        self.parts, pool.sent_plans[self.handle] = parts, self
        pool.stream.extend([Define(1 << worker, self.handle, part) for worker, part in parts.items()])

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.pool.stream.append(Forget(self.mask, self.handle))
        except (AttributeError, TypeError):  # Ctrl-C came before it was whole, or Python is exiting.
            pass


def remember(pool: Pool, key: Hashable, plan: Any) -> Any:
    if len(pool.plans) >= _MOST_PLANS:
        for old in list(pool.plans)[: _MOST_PLANS // 2]:
            pool.plans.pop(old, None)
    pool.plans[key] = plan
    return plan
