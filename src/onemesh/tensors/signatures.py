"""Takes a call's arguments apart: what a plan depends on goes into its key, and the rest is passed to it."""

import functools
import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.runtime.protocol.commands import LocalDevice, Scalar
from onemesh.sharding.calls import Call, Operand
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import Spec

NUMBERS = frozenset((int, float, bool, complex))
_SIMPLE = frozenset((int, str, type(None), torch.dtype, torch.memory_format, torch.layout))
_LISTS = frozenset((list, tuple, torch.Size))
_default_dtype = torch.get_default_dtype
_scalar = functools.cache(Scalar)


class NeedsController(Exception):
    """An argument that workers cannot take: a sparse tensor, a storage, another device."""


def take_apart(op: Op, args: Args, kwargs: Kwargs) -> tuple[tuple[object, ...], list[Any], list[object]]:
    """The key of the call's plan, with the default dtype second; its tensors; the scalars that change no plan."""
    key: list[object] = [op, _default_dtype()]
    tensors: list[torch.Tensor] = []
    scalars: list[object] = []
    _scan(enumerate(args), op.scalars, key, tensors, scalars)
    if kwargs:
        key += kwargs
        _scan(kwargs.items(), op.scalars, key, tensors, scalars)
    if op.is_random:
        scalars.append(0)  # the place of its Philox key
    return tuple(key), tensors, scalars


def view_key(op: Op, parent: Spec, args: Args, kwargs: Kwargs) -> tuple[object, ...]:
    """As `take_apart` gives it for a tensor of this spec and then `args`, which hold no other tensor."""
    key: list[object] = [op, _default_dtype(), parent]
    if args:
        _scan(enumerate(args, 1), op.scalars, key, [], [])
    if kwargs:
        key += kwargs
        _scan(kwargs.items(), op.scalars, key, [], [])
    return tuple(key)


def _scan(
    items: Iterable[tuple[int | str, Any]],
    free: Container[int | str],
    key: list[object],
    tensors: list[torch.Tensor],
    scalars: list[object],
) -> None:
    """Walk (place or name, argument) pairs. `free` holds the places whose numbers stay out of the key."""
    for place, argument in items:
        kind = type(argument)
        if kind is Tensor:
            node = argument._node
            key.append((node.value or node.current()).spec)
            tensors.append(argument)
        elif kind in NUMBERS and place in free:
            # The type stays in: 1, 1.0 and True are equal as keys, but promote differently.
            key.append(kind)
            scalars.append(argument)
        elif kind in _SIMPLE:
            key.append(argument)
        elif kind in _LISTS:
            key.append((len(argument),))
            kinds = set(map(type, argument))
            kind = kinds.pop() if len(kinds) == 1 else list
            # Sizes, or an optimizer's hundreds of tensors or rates.
            if kind is Tensor:
                key += [(tensor._node.value or tensor._node.current()).spec for tensor in argument]
                tensors += argument
            elif kind in NUMBERS and place in free:
                key.append(kind)
                key.append(...)  # which tells this from a list whose first item alone is of that kind
                scalars += argument
            elif kind is int:
                key += argument
            else:
                _scan(zip(itertools.repeat(place), argument), free, key, tensors, scalars)
        elif kind in NUMBERS:
            key.append((kind, repr(argument)))
        elif isinstance(argument, Tensor):  # of a subclass
            key.append(argument._node.current().spec)
            tensors.append(argument)
        elif isinstance(argument, torch.Tensor):
            if (
                argument.layout != torch.strided
                or argument.is_quantized
                or argument.is_meta
                or argument.is_nested
            ):
                raise NeedsController
            key.append((argument.shape, argument.stride(), argument.dtype))
            tensors.append(argument)
        elif kind is torch.Generator:
            key.append(None)
        elif kind is torch.device and _stays(argument, tensors):
            key.append(LocalDevice)
        elif callable(argument):
            key.append(argument)
        else:
            raise NeedsController


def _stays(device: torch.device, tensors: list[torch.Tensor]) -> bool:
    """Whether a result on this device belongs on the mesh. Our tensors say `cpu`, wherever they are."""
    meshes = (tensor.device_mesh for tensor in tensors if isinstance(tensor, Tensor))
    return device.type == "cpu" or any(mesh.device_type == device.type for mesh in meshes)


def specs_of(tensors: Sequence[torch.Tensor]) -> list[Spec | None]:
    """None for a plain tensor."""
    return [tensor._node.current().spec if isinstance(tensor, Tensor) else None for tensor in tensors]


def call_of(op: Op, args: Args, kwargs: Kwargs, specs: Sequence[Spec | None], scalars: list[object]) -> Call:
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
    return Call(op, new_args, new_kwargs, operands, scalars, mesh)
