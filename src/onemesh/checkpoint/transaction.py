"""Lets any `load_state_dict` run on tensors that are not read yet, and takes back what it did if it fails.

Pieces are made when a command first names them. So a saved tensor costs nothing until something computes with it,
and a `copy_` of it only notes what the target is to hold. The old pieces are never written to. They are freed
before most of the new ones are read, so the workers do not hold a model twice.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onemesh.checkpoint import piece_files
from onemesh.checkpoint.index import Stored
from onemesh.checkpoint.trees import refill
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import whole_box
from onemesh.layout.strides import same_strides
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import PerRank
from onemesh.tensors import spmd
from onemesh.tensors.storage import Node, Storage
from onemesh.tensors.tensor import Tensor, layout_of, redistributed, wrap
from onemesh.tensors.transfers import move
from onemesh.tensors.values import Spec, Value, spec_of

# This much is read beside the old pieces, so that a load can still be taken back if the workers cannot read.
_TRIAL_BYTES = 1 << 28


@dataclass(frozen=True, eq=False)
class Unread:
    """A saved tensor. `read(layout, dtype)` gives it in a storage of its own, or with no layout as a plain tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Layout | None, torch.dtype], torch.Tensor]

    @staticmethod
    def of(stored: Stored) -> "Unread":
        return Unread(stored.shape, stored.dtype, partial(_read, stored))

    def plain(self) -> torch.Tensor:
        return self.read(None, self.dtype)


def _read(stored: Stored, layout: Layout | None, dtype: torch.dtype) -> torch.Tensor:
    if layout is None:
        return piece_files.read(whole_box(stored.shape), dtype, stored.sources, torch.device("cpu"))
    arguments = (PerRank(layout.boxes), dtype, stored.sources)
    return spmd.launch(piece_files.read_task, layout.mesh, *arguments, outputs=[(layout, dtype)])[0]


class _Deferred(Value):
    """Pieces that are made when their handle is first asked for."""

    __slots__ = ("made", "source")

    def __init__(self, spec: Spec, source: Unread | Value) -> None:
        self.spec, self.pool, self.mask = spec, spec.pool, spec.mask
        self.source = source
        self.made: Value | None = None

    @property
    def handle(self) -> int:  # type: ignore[override]
        return self.make().handle

    def make(self) -> Value:
        if self.made is None:
            spec = self.spec
            with torch.no_grad():
                if isinstance(self.source, Value):
                    made = move(self.source, spec.layout)
                    made.spec = spec
                else:
                    made = _as_value(self.source.read(spec.layout, spec.dtype), spec)
            self.made = self.source = made
        return self.made

    def __del__(self) -> None:
        """`made` frees the pieces."""


def _as_value(fresh: Any, spec: Spec) -> Value:
    """The pieces of a tensor that nothing else refers to, with the order in memory that `spec` has."""
    if same_strides(spec.shape, fresh.stride(), spec.strides):
        value = fresh._node.current()
    else:
        order = sorted(range(fresh.ndim), key=lambda dim: -spec.strides[dim])
        ordered = fresh.permute(order).contiguous().permute([order.index(dim) for dim in range(fresh.ndim)])
        value = move(ordered._node.current(), spec.layout)
    value.spec = spec
    return value


def _whole_storage(tensor: object) -> Storage | None:
    """The storage, if the tensor is all of it in its own order, as a parameter and its `.data` are."""
    if not isinstance(tensor, Tensor) or type(storage := tensor._node.storage) is not Storage:
        return None
    spec = storage.value.spec
    if spec.bits or tensor._node.offset or tensor.is_conj() or tensor.is_neg():
        return None
    same = (tensor.shape, tensor.dtype) == (spec.shape, spec.dtype)
    return storage if same and same_strides(spec.shape, tensor.stride(), spec.strides) else None


def stored_layout(tensor: Tensor) -> Layout:
    """Unlike `layout_of`, it makes no pieces for a view of a whole storage."""
    storage = _whole_storage(tensor)
    return (storage.value.spec.layout if storage else layout_of(tensor)).reduced()


class Transaction(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.undo = ExitStack()
        self.filled: dict[int, object] = {}  # the plain containers that have been given saved contents
        self._seen: dict[int, object] = {}
        self._old: dict[Storage, Value] = {}
        self._written: list[weakref.ref[Tensor]] = []
        self._loaded: weakref.WeakKeyDictionary[Storage, None] = weakref.WeakKeyDictionary()

    def tensor(self, unread: Unread, layout: Layout) -> Tensor:
        storage = Storage(_Deferred(spec_of(current_pool(), layout, unread.dtype), unread))
        self._loaded[storage] = None
        return wrap(storage)

    def protect(self, thing: object, tensors: bool = True) -> None:
        """Remember the tensors and the contents of the dicts, lists and sets in `thing`, however they are nested."""
        if id(thing) in self._seen or not isinstance(thing, dict | list | set | tuple | torch.Tensor):
            return
        if tensors:
            self._seen[id(thing)] = thing
        if not isinstance(thing, torch.Tensor):
            if not isinstance(thing, tuple):
                self.undo.callback(_restore_contents, thing, _contents(thing))
            for item in thing.values() if isinstance(thing, dict) else thing:
                self.protect(item, tensors)
        elif tensors and isinstance(thing, Tensor):
            self.undo.callback(_restore_node, thing, thing._node)
            if type(storage := thing._node.storage) is Storage and storage not in self._old:
                self._old[storage] = old = storage.value
                self.undo.callback(_replace, storage, old)
                if type(old) in (Value, _Deferred):  # Any other kind has no pieces that could be written to.
                    _replace(storage, _Deferred(old.spec, old))
        elif tensors and thing.layout == torch.strided and not torch.nn.parameter.is_lazy(thing):
            self.undo.callback(_restore_plain, thing, thing.data, thing.data.clone())

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is torch.Tensor.copy_ and len(args) > 1 and self._took_copy(args[0], args[1]):
            return args[0]
        return func(*args, **(kwargs or {}))

    def _took_copy(self, target: Tensor, source: object) -> bool:
        """A copy over a whole storage replaces its pieces. So it also works on the result of a failed op."""
        storage = _whole_storage(target)
        if storage is None or storage not in self._old or not isinstance(source, torch.Tensor):
            return False
        recorded = torch.is_grad_enabled() and (target.requires_grad or source.requires_grad)
        if recorded or source.shape != target.shape:
            return False
        old = storage.value.spec
        spec = spec_of(
            old.pool, old.layout.reduced(), old.dtype, old.strides, gathered_on_use=old.gathered_on_use
        )
        saved = origin.value if (origin := _whole_storage(source)) else None
        if isinstance(saved, _Deferred) and isinstance(saved.source, Unread):
            _replace(storage, _Deferred(spec, saved.source))
        else:
            _replace(storage, _as_value(redistributed(source.to(spec.dtype), spec.layout, spec.pool), spec))
        self._loaded[storage] = None
        self._written.append(weakref.ref(target))
        return True

    def _commit(self) -> None:
        """Once the old pieces are gone, a tensor that fails to be read raises at its use, as after any failed op."""
        trial: list[Storage] = []
        size = 0
        for storage in list(self._loaded):
            if (size := size + storage.value.spec.nbytes) <= _TRIAL_BYTES or not trial:
                trial.append(storage)
        _require_read(trial)
        self.undo.pop_all()
        self._seen.clear()
        while self._old:
            storage, _ = self._old.popitem()
            if isinstance(value := storage.value, _Deferred) and isinstance(value.source, Value):
                storage.value = value.source  # the old pieces, or their copy if something has used them
        for reference in self._written:
            if (tensor := reference()) is not None:
                torch.autograd.graph.increment_version(tensor)
        _require_read(list(self._loaded))


@contextmanager
def all_or_nothing() -> Iterator[Transaction]:
    transaction = Transaction()
    with transaction.undo:
        with transaction:
            yield transaction
        transaction._commit()


def _require_read(storages: Sequence[Storage]) -> None:
    by_mesh: dict[DeviceMesh, list[Value]] = {}
    for storage in storages:
        if isinstance(storage.value, _Deferred):
            storage.value = storage.value.make()
        by_mesh.setdefault(storage.value.spec.layout.mesh, []).append(storage.value)
    for mesh, values in by_mesh.items():
        look = partial(spmd.collect, piece_files.look_task, mesh, [], [])
        if error := look(*values).exception():
            for future in [look(value) for value in values]:  # or a later `synchronize` would report the rest
                future.exception()
            raise error


def _replace(storage: Storage, value: Value) -> None:
    storage.drop_views()
    storage.value = value


def _contents(container: dict[Any, Any] | list[Any] | set[Any]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore_contents(container: dict[Any, Any] | list[Any] | set[Any], old: list[object]) -> None:
    now = _contents(container)
    if len(now) != len(old) or any(map(is_not, now, old)):
        refill(container, dict(zip(old, old[len(old) // 2 :])) if isinstance(container, dict) else old)


def _restore_node(tensor: Tensor, node: Node) -> None:
    if tensor._node is not node:
        tensor.data = wrap(node)


def _restore_plain(tensor: torch.Tensor, memory: torch.Tensor, value: torch.Tensor) -> None:
    tensor.data = memory
    if 0 not in memory.stride():  # An expanded tensor cannot be written to.
        memory.copy_(value)
