"""Stand-ins: tensors with no data, made from the signature of a graph's inputs, on which the graph is recorded."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from onemesh.compiler.lines import Autocast, modes
from onemesh.compiler.tape import Tape, Uncapturable
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.strides import dense_strides
from onemesh.nested import leaves
from onemesh.one_gpu import autocast
from onemesh.runtime.controller.pool import Pool
from onemesh.tensors import sharded_parameters
from onemesh.tensors.sharded_parameters import PrefetchOrder, ShardedParameter, Unit
from onemesh.tensors.storage import Excerpt, Storage, View, reduce_pending
from onemesh.tensors.tensor import Tensor, wrap
from onemesh.tensors.values import Spec, Value, spec_of
from onemesh.torch_compat.settings import attention_backends

UNTRACKED, LEAF, INNER = range(3)


class MeshInput(NamedTuple):
    spec: Spec
    tracked: int
    is_view: bool
    first: int  # the place of the first input on its storage
    # Of a sharded parameter: its gathered layout, `Unit.kept`, and the first inputs of its unit and prefetch order.
    sharded: tuple[Layout, bool, int, int] | None


class PlainInput(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    tracked: int


class OtherInput(NamedTuple):
    kind: type  # 1 and True are equal, but promote differently
    value: Hashable


# All of an input that a recording depends on. A signature has one for each input.
InputSpec = MeshInput | PlainInput | OtherInput | type[float]


class Source(NamedTuple):
    """Where an input slot's pieces come from: an input's own, its gathered ones, or its upload to a mesh."""

    place: int
    gathered: bool = False
    upload: Spec | None = None


class GlobalState(NamedTuple):
    grad: bool
    autocast: Autocast
    attention: tuple[int, ...]
    default_dtype: torch.dtype

    def modes(self) -> contextlib.AbstractContextManager[None]:
        return modes(self.grad, (self.autocast,), self.attention)


def global_state() -> GlobalState:
    grad, dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    return GlobalState(grad, autocast.current(), attention_backends(), dtype)


def signature_of(args: Sequence[object]) -> tuple[InputSpec, ...]:
    if sharded_parameters.pending_release:
        sharded_parameters.release_pending()
    if views := [arg._node for arg in args if isinstance(arg, Tensor) and isinstance(arg._node, View)]:
        # A graph can reduce a storage, but not the storage behind a view.
        reduce_pending(views, [None] * len(views))
    signature: list[InputSpec] = []
    seen: dict[object, int] = {}  # the first input of each storage, unit and prefetch order
    for place, arg in enumerate(args):
        if isinstance(arg, Tensor):
            node = arg._node
            spec, storage, sharded = (node.value or node.current()).spec, node.storage, None
            if spec.gathered_on_use:
                unit = storage.parameter.unit
                firsts = seen.setdefault(unit, place), seen.setdefault(unit.order, place)
                sharded = (storage.parameter.layout, unit.kept, *firsts)
            tracked = (LEAF if arg.is_leaf else INNER) if arg.requires_grad else UNTRACKED
            first = seen.setdefault(storage, place)
            # A named tuple's own constructor would double the time of this loop.
            signature.append(tuple.__new__(MeshInput, (spec, tracked, node is not storage, first, sharded)))
        elif type(arg) is float:
            signature.append(float)
        elif isinstance(arg, torch.Tensor):
            if arg.layout != torch.strided or arg.is_quantized or arg.is_meta:
                raise Uncapturable("an argument is a sparse, quantized or meta tensor")
            tracked = INNER if arg.requires_grad else UNTRACKED
            signature.append(PlainInput(arg.shape, arg.stride(), arg.dtype, arg.device, tracked))
        elif isinstance(arg, Hashable) and not any(
            isinstance(x, torch.Tensor | torch.Generator) for x in leaves(arg)
        ):
            signature.append(OtherInput(type(arg), arg))
        else:
            raise Uncapturable(f"an argument is a {type(arg).__name__}")
    return tuple(signature)


class _Inner(torch.autograd.Function):
    """Makes a tensor that needs a gradient but is no leaf. Its own backward never runs."""

    @staticmethod
    def forward(ctx: object, anchor: torch.Tensor, storage: Storage) -> Tensor:
        return wrap(storage)


def _tensor(storage: Storage, tracked: int) -> Tensor:
    if tracked == INNER:
        with torch.enable_grad():
            return _Inner.apply(torch.empty(0, device="cpu", requires_grad=True), storage)
    tensor = wrap(storage)
    tensor.requires_grad = tracked == LEAF
    return tensor


class StandIns:
    """`tensors` has one for each of our tensors among the inputs, and `sources` says what each input slot is."""

    def __init__(self, tape: Tape, signature: Sequence[InputSpec]) -> None:
        self.sources: dict[int, Source] = {}
        self.orders: dict[int, PrefetchOrder] = {}
        self.tensors: dict[Source, Tensor] = {}
        self.sharded: set[int] = set()  # the slots of sharded parameters' stored pieces
        self.edges: dict[Source, GradientEdge] = {}  # of the sharded parameters
        self._tape = tape
        self._units: dict[int, Unit] = {}
        for place, given in enumerate(signature):
            if isinstance(given, MeshInput):
                self._make(place, given)

    def _value(self, spec: Spec, source: Source) -> Value:
        value = Value(spec)
        self.sources[self._tape.add_input(value)] = source
        return value

    def _make(self, place: int, given: MeshInput) -> None:
        spec = given.spec
        storage = (Excerpt if given.is_view else Storage)(self._value(spec.unmarked(), Source(place)))
        tensor = self.tensors[Source(place)] = _tensor(storage, given.tracked)
        if given.sharded:
            if tensor.requires_grad:  # To find the edge takes a view, which would later gather the parameter.
                self.edges[Source(place)] = get_gradient_edge(tensor)
            layout, kept, unit, order = given.sharded
            self.sharded.add(self._tape.slot(storage.value))
            if unit not in self._units:
                self._units[unit] = Unit(self.orders.setdefault(order, PrefetchOrder()), kept)
            ShardedParameter(storage, layout, self._units[unit])
            if kept:
                gathered = spec_of(spec.pool, layout, spec.dtype, dense_strides(spec.shape, spec.strides))
                storage.gathered = self._value(gathered, Source(place, gathered=True))

    def uploaded(self, place: int, given: PlainInput, mesh: DeviceMesh, pool: Pool) -> Tensor:
        """A plain input, as ops on `mesh` get it."""
        layout = Layout.replicated(mesh, given.shape)
        spec = spec_of(pool, layout, given.dtype, dense_strides(given.shape, given.strides))
        if (source := Source(place, upload=spec)) not in self.tensors:
            self.tensors[source] = _tensor(Storage(self._value(spec, source)), given.tracked)
        return self.tensors[source]
