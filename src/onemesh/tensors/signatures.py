"""Takes a call's arguments apart: what a plan depends on goes into its key, and the rest is passed to it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.native import _lib
from onemesh.runtime.protocol.commands import LocalDevice, Scalar
from onemesh.sharding.calls import Call, Operand
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import Spec

NUMBERS = frozenset((int, float, bool, complex))
_CONSTANTS = frozenset((str, type(None), torch.dtype, torch.memory_format, torch.layout, Spec))
_scalar = functools.cache(Scalar)


class NeedsController(Exception):
    """An argument that workers cannot take: a sparse tensor, a storage, another device."""


class Plain(tuple[torch.Size, tuple[int, ...], torch.dtype]):
    """A plain tensor's shape, strides and dtype."""

    __slots__ = ()


def _key_item(argument: Any, tensors: list[torch.Tensor]) -> object:
    """For the rarer kinds of arguments. A plain tensor joins `tensors`."""
    if isinstance(argument, torch.Tensor):
        if (
            argument.layout != torch.strided
            or argument.is_quantized
            or argument.is_meta
            or argument.is_nested
        ):
            raise NeedsController
        tensors.append(argument)
        return Plain((argument.shape, argument.stride(), argument.dtype))
    kind = type(argument)
    if kind in NUMBERS:
        return kind, repr(argument)
    if kind is torch.Generator:
        return None
    if kind is torch.device and _stays(argument, tensors):
        return LocalDevice
    if callable(argument):
        return argument
    raise NeedsController


# take_apart(op, args, kwargs) gives the key of the call's plan, its tensors, its scalars that change no plan, and the
# pool. The key has the op, the default dtype, and then the arguments, with each tensor's spec in its place.
take_apart = functools.partial(_lib.take_apart, Tensor, _CONSTANTS, _key_item, torch.get_default_dtype)


def _stays(device: torch.device, tensors: list[torch.Tensor]) -> bool:
    """Whether a result on this device belongs on the mesh. Our tensors say `cpu`, wherever they are."""
    meshes = (tensor.device_mesh for tensor in tensors if isinstance(tensor, Tensor))
    return device.type == "cpu" or any(mesh.device_type == device.type for mesh in meshes)


def specs_of(tensors: Sequence[torch.Tensor]) -> list[Spec | None]:
    """None for a plain tensor."""
    return [tensor._node.current().spec if isinstance(tensor, Tensor) else None for tensor in tensors]


def call_of(
    op: Op, args: Args, kwargs: Kwargs, specs: Sequence[Spec | None], scalars: Sequence[object]
) -> Call:
    """The call as a rule sees it, with a placeholder wherever `take_apart` took a tensor or a number."""
    for spec in specs:
        if spec and spec.pool.closed:
            spec.pool.require_open()
    mesh = next(filter(None, specs)).layout.mesh
    operands: list[Operand] = []
    numbers = iter(range(len(scalars)))

    def convert(place: int | str, argument: object) -> object:
        if type(argument) is int and place not in op.scalars:
            return argument
        if isinstance(argument, torch.Tensor):
            spec = specs[len(operands)]
            layout = spec.layout if spec else Layout.replicated(mesh, argument.shape)
            layout = layout if layout.mesh is mesh else layout.on(mesh)
            strides = spec.strides if spec else argument.stride()
            bits = spec.bits if spec else 0
            operands.append(Operand(len(operands), layout, strides, argument.dtype, spec is None, bits))
            return operands[-1]
        if type(argument) in NUMBERS and place in op.scalars:
            return _scalar(next(numbers))
        if isinstance(argument, (list, tuple)):
            return [convert(place, item) for item in argument]
        if isinstance(argument, torch.Generator) or place == "pin_memory":
            return None
        return LocalDevice() if isinstance(argument, torch.device) else argument

    new_args = tuple(map(convert, itertools.count(), args))
    new_kwargs = {name: convert(name, argument) for name, argument in kwargs.items()}
    # A random op's last scalar is its Philox key.
    return Call(op, new_args, new_kwargs, operands, [*scalars, *[0] * op.is_random], mesh)
