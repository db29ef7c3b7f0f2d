"""How each meta storage got its values: a graph of the calls that would have given them on a real device.

It is kept by storage, so views, `.data` and `Parameter(x)` need no record. `meta_device` reports the calls.
"""

import contextlib
import itertools
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from onemesh.layout.strides import dense_strides, may_overlap
from onemesh.nested import leaves, mapped
from onemesh.sharding.overwrites import EMPTY_LIKE, LIKE, OVERWRITING
from onemesh.torch_compat import meta_device
from onemesh.torch_compat.meta_device import Args, Function, Kwargs, is_plain_meta, is_watched

# The most elements of a real tensor that are kept. A LoRA matrix fits, and a layer that is offloaded does not.
_MOST_KEPT = 1 << 21
_EMPTY = (torch.empty, torch.empty_strided, torch.empty_permuted)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.ops.aten._to_copy.default)
# Factories that workers can run in pieces, by filling an empty tensor.
_FILLS: dict[Function, Function] = {
    torch.zeros: torch.Tensor.zero_,
    torch.ones: lambda tensor: tensor.fill_(1),
    torch.full: torch.Tensor.fill_,
    torch.rand: torch.Tensor.uniform_,
    torch.randn: torch.Tensor.normal_,
}


@dataclass(frozen=True)
class Geometry:
    """How a tensor lies in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    function: Function
    args: Args  # with an `Operand` for each meta tensor
    kwargs: Kwargs
    number: int = field(default_factory=itertools.count().__next__)

    @property
    def operands(self) -> list["Operand"]:
        return [leaf for leaf in leaves(self.args, self.kwargs) if isinstance(leaf, Operand)]


class Contents(NamedTuple):
    """What a storage holds between two writes."""

    base: Geometry  # a tensor that covers the storage
    call: Call | None = None  # None where the values are not known
    place: int = 0  # among the operands that the call writes to, and then its results
    gaps: bool = False  # whether it has been filled in slices, which may have left some elements out


@dataclass(frozen=True, eq=False)
class Operand:
    contents: Contents
    view: Geometry
    read: bool = True
    written: bool = False


_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, Contents] = weakref.WeakKeyDictionary()


def _geometry(tensor: torch.Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)


def _is_followed(tensor: torch.Tensor) -> bool:
    """A `Geometry` cannot say that a view is conjugated or negated."""
    return is_watched(tensor) and not (tensor.is_conj() or tensor.is_neg())


def _covers(tensor: torch.Tensor) -> bool:
    whole = tensor.nbytes == tensor.untyped_storage().nbytes()
    return whole and not may_overlap(tuple(tensor.shape), tensor.stride())


def _unknown(tensor: torch.Tensor) -> Contents:
    if _covers(tensor):
        return Contents(_geometry(tensor))
    return Contents(Geometry((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0, tensor.dtype))


def operand(tensor: torch.Tensor, read: bool = True, written: bool = False) -> Operand:
    """A meta tensor as it is now."""
    if not is_plain_meta(tensor) or (not read and not written):
        alone = Geometry(tuple(tensor.shape), dense_strides(tensor.shape, tensor.stride()), 0, tensor.dtype)
        return Operand(Contents(alone), alone, read)
    storage = tensor.untyped_storage()
    contents = _contents.get(storage) if _is_followed(tensor) else None
    resized = (
        contents
        and torch.Size(contents.base.shape).numel() * contents.base.dtype.itemsize != storage.nbytes()
    )
    if contents is None or resized or (not read and _covers(tensor)):
        contents = _unknown(tensor)
    return Operand(contents, _geometry(tensor), read, written)


def forget(module: nn.Module) -> None:
    for tensor in filter(is_plain_meta, (*module.parameters(), *module.buffers())):
        _contents.pop(tensor.untyped_storage(), None)


def asked(frame: FrameType) -> None:
    """As in `if not self.weight.is_meta: self.apply(init)`."""
    if re.search("init|reset", frame.f_code.co_name) and isinstance(
        owner := frame.f_locals.get("self"), nn.Module
    ):
        forget(owner)


def op(op: meta_device.OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
    name = meta_device.name_of(op)
    if torch.Tag.inplace_view in op.tags or name == "aten::set_":
        return
    written: list[Any] = []
    unread: list[object] = [0] if name in OVERWRITING or name in LIKE else []
    for key, (place, is_out) in meta_device.written(op).items():
        written.append(key if key in kwargs else place)
        unread += [key] * is_out
    given = {tensor.untyped_storage() for tensor in leaves(args, kwargs) if is_plain_meta(tensor)}
    results = [x if is_plain_meta(x) and x.untyped_storage() not in given else None for x in leaves(result)]
    if name in EMPTY_LIKE:
        _set(results, None)
    elif written or any(tensor is not None for tensor in results):
        _record(op, args, kwargs, written, unread, results)


def factory(function: Function, args: Args, kwargs: Kwargs, result: torch.Tensor) -> None:
    if function in _FROM_DATA:
        data = next(leaves(args[:1] or kwargs), None)
        if not (isinstance(data, torch.Tensor) and data.is_meta):
            _set([result], None)
            # The data may hold what has no value here, such as meta tensors in a list.
            with contextlib.suppress(Exception):
                data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
                if not isinstance(data, torch.Tensor):
                    data = torch.as_tensor(data, dtype=result.dtype, device="cpu")
                _record(torch.Tensor.copy_, (result, data), {}, [0], [0])
    elif kwargs.get("out") is not None:
        return
    elif function in _FILLS:
        value = (args[1:] or [kwargs["fill_value"]]) if function is torch.full else ()
        generator = {key: kwargs[key] for key in kwargs.keys() & {"generator"}}
        _set([result], None)
        _record(_FILLS[function], (result, *value), generator, [0], [0])
    elif function in _EMPTY:
        _set([result], None)
    else:
        _record(function, args, {**kwargs, "dtype": result.dtype, "device": "cpu"}, [], [], [result])


def initialiser(function: Function, tensor: torch.Tensor, args: Args, kwargs: Kwargs) -> None:
    _record(function, (tensor, *args), kwargs, [0], [0])


def _record(
    function: Function,
    args: Args,
    kwargs: Kwargs,
    written: Sequence[object],
    unread: Sequence[object],
    results: Sequence[torch.Tensor | None] = (),
) -> None:
    """`written` and `unread` hold the places and names of arguments. `results` are the new tensors."""
    targets: list[tuple[torch.Tensor, Operand]] = []
    known = True

    def kept(key: int | str, leaf: object) -> object:
        nonlocal known
        if not isinstance(leaf, torch.Tensor):
            return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
        if not leaf.is_meta:
            known = known and _can_keep(leaf)
            return leaf.detach().to("cpu", copy=True) if known else None
        found = operand(leaf, key not in unread, key in written)
        known = known and (found.contents.call is not None or not found.read)
        if found.written and is_plain_meta(leaf):
            targets.append((leaf, found))
        return found

    call = Call(
        function,
        tuple(mapped(argument, lambda leaf, key=key: kept(key, leaf)) for key, argument in enumerate(args)),  # type: ignore[misc]
        {key: mapped(argument, lambda leaf, key=key: kept(key, leaf)) for key, argument in kwargs.items()},  # type: ignore[misc]
    )
    # Two writes to one storage would each be replayed without the other.
    known = known and len({tensor.untyped_storage() for tensor, _ in targets}) == len(targets)
    for place, (tensor, before) in enumerate(targets):
        base, earlier, _, gaps = before.contents
        gaps = gaps or (earlier is None and not _covers(tensor))
        # NaN will mark the gaps, so only floating-point numbers can have any.
        markable = base.dtype.is_floating_point and base.dtype == tensor.dtype
        sound = known and _is_followed(tensor) and (markable or not gaps)
        _contents[tensor.untyped_storage()] = Contents(base, call, place, gaps) if sound else Contents(base)
    _set(results, call if known else None, len(targets))


def _can_keep(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_quantized and tensor.is_cpu and tensor.numel() <= _MOST_KEPT


def _set(results: Sequence[torch.Tensor | None], call: Call | None, first: int = 0) -> None:
    for place, tensor in enumerate(results, first):
        if tensor is not None:
            meta_device.watch(tensor)
            whole = call is not None and _covers(tensor)
            _contents[tensor.untyped_storage()] = (
                Contents(_geometry(tensor), call, place) if whole else _unknown(tensor)
            )
