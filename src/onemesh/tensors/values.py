"""Pieces on the workers, and what the controller knows of them."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import mesh_mask
from onemesh.layout.strides import dense_strides
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import Define, Forget, Free, Piece, alias_handle
from onemesh.runtime.protocol.functions import pickled_plan
from onemesh.runtime.protocol.plans import Output, Plan, piece_of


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
        self.mask = mesh_mask(layout.mesh)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def piece(self, shape: tuple[int, ...]) -> Piece:
        return piece_of(shape, self.strides, self.dtype)

    def output(self, is_view: bool = False) -> Output:
        return Output(self.layout, None if is_view else self.strides, self.dtype)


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
    """A plan that its workers have been sent."""

    __slots__ = ("__weakref__", "parts")

    def __init__(self, pool: Pool, parts: Plan[Any]) -> None:
        pickled = pickled_plan(parts)
        super().__init__(pool, parts.mask)
        self.parts, pool.sent_plans[self.handle] = parts, self
        pool.stream.extend([Define(self.mask, self.handle, pickled)])

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.pool.stream.append(Forget(self.mask, self.handle))
        except (AttributeError, TypeError):  # Ctrl-C came before it was whole, or Python is exiting.
            pass
