"""Pieces on the workers, and what the controller knows of them."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from onemesh.layout.interning import Interned
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import mesh_mask
from onemesh.layout.strides import dense_strides
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import Define, Forget, Free, Piece, Run, alias_handle
from onemesh.runtime.protocol.plans import Outline, Output, Plan, Steps, piece_of
from onemesh.runtime.protocol.sites import user_site
from onemesh.sharding.templates import form_of


class Spec:
    """All of a tensor that a plan depends on. Equal specs are one object, so keys hash by identity."""

    __slots__ = (
        "__weakref__",
        "_form",
        "bits",
        "dtype",
        "gathered_on_use",
        "layout",
        "mask",
        "pool",
        "shape",
        "strides",
        "wrapping",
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
        self._form: Hashable = None
        self.wrapping: tuple[object, ...] | None = None  # what `wrap` makes a tensor at offset 0 from

    @property
    def form(self) -> Hashable:
        """All but its sizes: see `sharding/templates.py`."""
        if self._form is None:
            form = (self.dtype, self.bits, self.gathered_on_use, form_of(self.layout, self.strides))
            self._form = _token(form)
        return self._form

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def has_lost_a_worker(self) -> bool:
        return bool(self.pool.lost) and not self.pool.lost.keys().isdisjoint(self.layout.mesh.workers)

    def unmarked(self) -> "Spec":
        """The same, but not `gathered_on_use`."""
        return spec_of(self.pool, self.layout, self.dtype, self.strides) if self.gathered_on_use else self

    def piece(self, shape: tuple[int, ...]) -> Piece:
        return piece_of(shape, self.strides, self.dtype)

    def output(self, is_view: bool = False) -> Output:
        return Output(self.layout, None if is_view else self.strides, self.dtype)


_specs: Interned[Spec] = Interned()


@functools.lru_cache(maxsize=4096)
def _token(form: Hashable) -> object:
    """Stands for a form, and hashes more quickly."""
    return object()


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
    return _specs[key]() or _specs.add(key, Spec(*key))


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

    __slots__ = ("__weakref__", "_parts")

    def __init__(self, pool: Pool, parts: Plan[Any]) -> None:
        self._parts: Plan[Any] | None = parts
        self._send(pool, parts.mask, parts.pickled())

    def _send(self, pool: Pool, mask: int, pickled: bytes) -> None:
        self.pool, self.mask, self.handle = pool, mask, next(pool.handles)
        pool.sent_plans[self.handle] = self
        pool.stream.append(Define(mask, self.handle, pickled))  # It leaves with the command that runs it.

    @property
    def parts(self) -> Plan[Any]:
        assert self._parts is not None
        return self._parts

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.pool.stream.append(Forget(self.mask, self.handle))
        except (AttributeError, TypeError):  # Ctrl-C came before it was whole, or Python is exiting.
            pass


class SentSteps(SentPlan):
    """An op's plan, as an outline and the specs of its results. Its `Steps` are made only if they are asked for."""

    __slots__ = ("_is_view", "outline", "results")

    def __init__(self, pool: Pool, outline: Outline, results: Sequence[Spec | None], is_view: bool) -> None:
        self._parts, self.outline, self.results, self._is_view = None, outline, results, is_view
        sizes = [
            (spec.layout.lengths, None if is_view else spec.strides) if spec else None for spec in results
        ]
        self._send(pool, mesh_mask(outline.mesh), outline.pickled_with(sizes))

    @property
    def parts(self) -> Plan[Any]:
        if self._parts is None:
            outline = self.outline
            outputs = [spec.output(self._is_view) if spec else None for spec in self.results]
            self._parts = Steps(
                outline.name, outline.mesh, outline.call, outputs, outline.writes, outline.joint
            )
        return self._parts


def run_plan(
    key: Hashable,
    plan: Callable[[], Steps],
    inputs: Sequence[Value],
    outputs: Sequence[Value] = (),
    scalars: Sequence[object] = (),
) -> None:
    """Runs a plan that no rule has made. It is made and sent once, and kept under `key`."""
    pool = (outputs or inputs)[0].pool
    if (sent := pool.plans.find(key)) is None:
        pool.attach((steps := plan()).mesh)
        sent = pool.plans.add(key, SentPlan(pool, steps))
    read, made = [value.handle for value in inputs], [value.handle for value in outputs]
    pool.stream.emit(Run(sent.mask, sent.handle, read, made, scalars, user_site()))
