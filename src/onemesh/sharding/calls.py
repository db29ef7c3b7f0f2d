"""A call as a rule sees it, and the answers that a rule can give."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from onemesh import devices
from onemesh.devices.device import Device
from onemesh.layout.interning import lazy
from onemesh.layout.layout import Layout, Region
from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import leaves, mapped
from onemesh.runtime.protocol.commands import Input, LocalDevice, Scalar
from onemesh.runtime.protocol.functions import wire_form
from onemesh.sharding import index_checks
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.torch_compat import internals
from onemesh.torch_compat.shape_functions import blank_operand

_META = torch.device("meta")
_MOST_SIGNATURES = 4096
# By `Call.signature`: whether the op's shape function has agreed with its meta kernel, which checks more.
_agreed: dict[Hashable, bool] = {}


@dataclass(eq=False)
class Operand:
    """A tensor argument. One that is plain, or on another mesh, has the layout that it would come in."""

    index: int
    layout: Layout
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_plain: bool = False
    bits: int = 0  # lazy conjugation and negation

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_split(self, *dims: int) -> bool:
        """Whether any of `dims`, or of all dimensions, is dealt out to several workers."""
        splits = self.layout.splits
        return any(splits[dim].count > 1 for dim in (dims if dims and splits else range(len(splits))))

    def meta(self) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=_META)
        if self.bits:
            internals.set_lazy_bits(tensor, self.bits)
        return tensor


class Kernel:
    """What one worker runs: an aten op or a function that it can import, with a call's own placeholders."""

    def __init__(self, function: object, /, *args: object, **kwargs: object) -> None:
        self.function = wire_form(function)
        self.args, self.kwargs = args, kwargs

    def wire_arguments(self) -> tuple[Args, Kwargs]:
        return mapped(self.args, _on_wire), mapped(self.kwargs, _on_wire)


def _on_wire(leaf: object) -> object:
    return _input(leaf.index) if type(leaf) is Operand else wire_form(leaf)


_input = functools.cache(Input)


@dataclass
class Call:
    """An op and its arguments. Tensors are `Operand`s; numbers that may change between calls are `Scalar`s."""

    op: Op
    args: Args
    kwargs: Kwargs
    operands: list[Operand]
    scalars: list[object]
    mesh: DeviceMesh
    prices: tuple[float, ...] = ()  # of a byte along each of the mesh's axes, if they differ

    @property
    def key(self) -> Scalar:
        """A random op's Philox key."""
        return Scalar(len(self.scalars) - 1)

    @property
    def device(self) -> Device:
        return devices.get(self.mesh.device_type)

    def argument(self, name: str) -> Any:
        place = self.op.names.index(name)
        return (
            self.args[place] if place < len(self.args) else self.kwargs.get(name, self.op.defaults.get(name))
        )

    def all_positional(self) -> list[Any]:
        """The arguments before the schema's `*`, with defaults filled in."""
        return [*self.args, *map(self.argument, self.op.names[len(self.args) : self.op.positional])]

    @lazy
    def written(self) -> list[Operand]:
        if not self.op.writes:
            return []
        return [leaf for leaf in leaves(*map(self.argument, self.op.writes)) if isinstance(leaf, Operand)]

    def kernel(self, **changes: object) -> Kernel:
        """This call as a worker makes it, with some arguments changed by name."""
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in changes.items():
            if (place := self.op.names.index(name)) < len(args):
                args[place] = value
            else:
                kwargs[name] = value
        if not self.device.is_host and index_checks.guard_of(self.op.function):
            return Kernel(index_checks.guarded, self.op.function, *args, **kwargs)
        return Kernel(self.op.function, *args, **kwargs)

    def run_on(self, tensors: Sequence[torch.Tensor], device: str, function: Any = None) -> Any:
        """Run the op here, or a `function` of its arguments, on stand-ins for its operands."""

        def convert(leaf: object) -> object:
            if isinstance(leaf, Operand):
                return tensors[leaf.index]
            if isinstance(leaf, Scalar):
                return self.scalars[leaf.index]
            return torch.device(device) if isinstance(leaf, LocalDevice) else leaf

        function = function or internals.unwrapped(self.op.func)
        result = function(*mapped(self.args, convert), **mapped(self.kwargs, convert))
        # `mapped` would take a named tuple for a leaf.
        result = tuple(result) if isinstance(result, tuple) else result
        if not self.written:
            return result
        written = {id(tensors[operand.index]): operand for operand in self.written}
        return mapped(result, lambda leaf: written.get(id(leaf), leaf))

    @property
    def signature(self) -> Hashable:
        """The call without its operands' sizes, strides and layouts."""

        def convert(leaf: object) -> object:
            if isinstance(leaf, Operand):
                return leaf.dtype, len(leaf.strides), leaf.bits
            return type(self.scalars[leaf.index]) if isinstance(leaf, Scalar) else (type(leaf), leaf)

        return self.op, *self.kwargs, *map(convert, leaves(self.args, self.kwargs))

    @lazy
    def result(self) -> Any:
        """The op's result on meta tensors; a written operand stands for itself. Bad arguments raise here."""
        quick = None
        if self.op.shape_function and _agreed.get(signature := self.signature, True):
            with contextlib.suppress(Exception):  # The meta kernel has the last word.
                blanks = [blank_operand(x.shape, x.strides, x.dtype) for x in self.operands]
                quick = self.run_on(blanks, "meta", self.op.shape_function)
            if quick is not None and signature in _agreed:
                return quick
        result = self.run_on([operand.meta() for operand in self.operands], "meta")
        if quick is not None:
            if len(_agreed) > _MOST_SIGNATURES:
                _agreed.clear()
            _agreed[signature] = _described(quick) == _described(result)
        return result

    @property
    def outputs(self) -> list[Any]:
        """`result`, flattened."""
        result = self.result
        return [result] if type(result) is torch.Tensor else list(leaves(result))


def _described(result: object) -> list[object]:
    return [(type(x), x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in leaves(result)]


@dataclass
class Local:
    """A rule's most general answer: the boxes that each operand must come in, and what each worker runs.

    `inputs` has an entry for each operand; None leaves one as it is, for ops that read only its dtype.
    `outputs` has an entry for each of `call.outputs`. `kernel` defaults to the call itself. Where it differs by
    rank it is a function of the rank, which each worker calls for itself. That costs more to plan, and is not needed
    for the shape of a worker's result, which `ResultShape` stands for.
    """

    inputs: Sequence[Layout | Region | None]
    outputs: Sequence[Layout | None]
    kernel: Kernel | Callable[[int], Kernel] | None = None
    may_copy: bool = False  # for a view: see `View`
    small: bool = False  # the operands are summaries, so to gather them is no fallback
    # The workers along these axes run the kernel together, and it may use their `communicator()`.
    joint: tuple[int, ...] = ()


class LocalView(NamedTuple):
    """A view that needs no move. Each worker makes the call itself, unless one of the last two is set."""

    layout: Layout
    strides: Sequence[int]
    offset: int = 0
    shaping: object = None  # takes a piece, and the shape of the worker's result
    by_rank: tuple[Any, ...] = ()  # a function and its first arguments, which with a rank give a `Kernel`


@dataclass
class Composite:
    """Run `function(*args, **kwargs)`, written in other ops, on the real tensors, with defaults filled in.

    Results are cast and laid out as the op's own would be, unless the op has no meta kernel.
    """

    function: Callable[..., Any]
