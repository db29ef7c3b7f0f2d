"""What a recording depends on in its inputs, and tensors with no data that are made from that alone."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from onemesh.compiler.lines import Autocast, modes
from onemesh.compiler.tape import Tape, Uncapturable
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.strides import dense_strides
from onemesh.nested import leaves
from onemesh.one_gpu import autocast
from onemesh.tensors import sharded_parameters
from onemesh.tensors.storage import Excerpt, Storage, View, reduce_pending
from onemesh.tensors.tensor import Tensor, wrap
from onemesh.tensors.values import Spec, Value, spec_of
from onemesh.torch_compat.settings import attention_backends

UNTRACKED, LEAF, INNER = range(3)


class Ours(NamedTuple):
    spec: Spec
    tracked: int
    is_view: bool
    first: int  # the place of the first input on its storage
    # The layout lent, whether it is kept, and which unit and order.
    parameter: tuple[Layout, bool, int, int] | None


class Plain(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    tracked: int


class Other(NamedTuple):
    kind: type  # 1 and True are equal, but promote differently
    value: Hashable


Given = Ours | Plain | Other | type[float]


class Source(NamedTuple):
    """Where an input slot's pieces come from: an input's own, those it is lent as, or its upload to a mesh."""

    place: int
    whole: bool = False
    upload: Spec | None = None


class Ambient(NamedTuple):
    grad: bool
    autocast: Autocast
    attention: tuple[int, ...]
    default_dtype: torch.dtype

    def modes(self) -> contextlib.AbstractContextManager[None]:
        return modes(self.grad, (self.autocast,), self.attention)


def ambient() -> Ambient:
    return Ambient(
        torch.is_grad_enabled(), autocast.current(), attention_backends(), torch.get_default_dtype()
    )


def givens_of(args: Sequence[Any]) -> tuple[Given, ...]:
    if sharded_parameters.pending_release:
        sharded_parameters.release_pending()
    if views := [arg._node for arg in args if type(arg) is Tensor and type(arg._node) is View]:
        # A graph can reduce a storage, but not the storage behind a view.
        reduce_pending(views, [None] * len(views))
    givens: list[Given] = []
    seen: dict[Any, int] = {}
    for place, arg in enumerate(args):
        if type(arg) is Tensor:
            node = arg._node
            spec, storage, parameter = (node.value or node.current()).spec, node.storage, None
            if spec.gathered_on_use:
                unit = storage.parameter.unit
                parameter = (
                    storage.parameter.layout,
                    unit.kept,
                    seen.setdefault(unit, place),
                    seen.setdefault(unit.order, place),
                )
            tracked = (LEAF if arg.is_leaf else INNER) if arg.requires_grad else UNTRACKED
            givens.append(
                Ours(spec, tracked, node is not storage, seen.setdefault(storage, place), parameter)
            )
        elif type(arg) is float:
            givens.append(float)
        elif isinstance(arg, torch.Tensor):
            if arg.layout != torch.strided or arg.is_quantized or arg.is_meta:
                raise Uncapturable("an argument is a sparse, quantized or meta tensor")
            givens.append(Plain(arg.shape, arg.stride(), arg.dtype, arg.device, INNER * arg.requires_grad))
        elif isinstance(arg, Hashable) and not any(
            isinstance(x, torch.Tensor | torch.Generator) for x in leaves(arg)
        ):
            givens.append(Other(type(arg), arg))
        else:
            raise Uncapturable(f"an argument is a {type(arg).__name__}")
    return tuple(givens)


class _Inner(torch.autograd.Function):
    """Makes a tensor that needs a gradient but is no leaf. Its own backward never runs."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, storage: Storage) -> Tensor:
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

    def __init__(self, tape: Tape, givens: Sequence[Given]) -> None:
        self.sources: dict[int, Source] = {}
        self.orders: dict[int, sharded_parameters.PrefetchOrder] = {}
        self.tensors: dict[Source, Tensor] = {}
        self._tape, self._givens = tape, givens
        self._units: dict[int, sharded_parameters.Unit] = {}
        for place, given in enumerate(givens):
            if isinstance(given, Ours):
                self._make(place, given)

    def _value(self, spec: Spec, source: Source) -> Value:
        value = Value(spec)
        self.sources[self._tape.admit(value)] = source
        return value

    def _make(self, place: int, given: Ours) -> None:
        spec = given.spec
        storage = (Excerpt if given.is_view else Storage)(self._value(spec, Source(place)))
        if given.parameter:
            layout, kept, unit, order = given.parameter
            if unit not in self._units:
                self._units[unit] = sharded_parameters.Unit(
                    self.orders.setdefault(order, sharded_parameters.PrefetchOrder()), kept
                )
            sharded_parameters.ShardedParameter(storage, layout, self._units[unit])
            if kept:
                whole = spec_of(spec.pool, layout, spec.dtype, dense_strides(spec.shape, spec.strides))
                storage.gathered = self._value(whole, Source(place, whole=True))
        self.tensors[Source(place)] = _tensor(storage, given.tracked)

    def uploaded(self, place: int, mesh: DeviceMesh, pool: Any) -> Tensor:
        """A plain input, as ops on `mesh` get it."""
        given: Any = self._givens[place]
        layout = Layout.replicated(mesh, given.shape)
        source = Source(
            place, upload=spec_of(pool, layout, given.dtype, dense_strides(given.shape, given.strides))
        )
        if source not in self.tensors:
            self.tensors[source] = _tensor(Storage(self._value(source.upload, source)), given.tracked)  # type: ignore[arg-type]
        return self.tensors[source]
