"""Hands saved entries to a module's own `load_state_dict`, so that its hooks and overrides all have their say."""

import copy
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from onemesh.checkpoint.transaction import Transaction, Unread, stored_layout
from onemesh.checkpoint.trees import inside
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.placements import Shard
from onemesh.nested import leaves, mapped
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

# A tensor that the module has no place for yet is whole on each worker up to this size, as buffers are.
_SPLIT_ABOVE = 1 << 20
_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): [^[]*\[(.*?)\][^[]*\[(.*?)\]")


class Mismatch(Exception):
    """What was saved does not fit the state. The caller adds which file it is."""


class WrongShape(Mismatch):
    def __init__(self, name: str, wanted: object, saved: object) -> None:
        super().__init__(f"{name} is {wanted}, but was saved as {saved}")


class Missing(Mismatch):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was not saved")
        self.name = name


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    memory = tensor._node.storage if isinstance(tensor, Tensor) else tensor.data_ptr() or id(tensor)
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def meshes_of(*things: object) -> list[DeviceMesh]:
    tensors = (leaf for leaf in leaves(*things) if isinstance(leaf, Tensor))
    return list(dict.fromkeys(stored_layout(tensor).mesh for tensor in tensors))


def split_over(mesh: DeviceMesh, shape: tuple[int, ...]) -> Layout:
    if torch.Size(shape).numel() <= _SPLIT_ABOVE:
        return Layout.replicated(mesh, shape)
    return Layout.of(mesh, shape, [Shard(shape.index(max(shape)))] * mesh.ndim)


def placed(transaction: Transaction, saved: Any, like: Any, mesh: DeviceMesh | None = None) -> Any:
    """`saved` with a tensor for each `Unread`, which lies where its counterpart in `like` does, or else on `mesh`."""
    if isinstance(saved, Unread):
        if isinstance(like, Tensor):
            layout = stored_layout(like)
            fits = layout.shape == saved.shape
            return transaction.tensor(saved, layout if fits else split_over(layout.mesh, saved.shape))
        if mesh is None or isinstance(like, torch.Tensor):
            return saved.plain()
        return transaction.tensor(saved, split_over(mesh, saved.shape))
    if isinstance(saved, dict) and not isinstance(saved, Counter):
        known = like if isinstance(like, Mapping) else {}
        result = copy.copy(saved)  # with its metadata, if it is a module's
        result.update({key: placed(transaction, item, known.get(key)) for key, item in saved.items()})
        return result
    if isinstance(saved, list | tuple):
        items = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
        return type(saved)(placed(transaction, item, items.get(place)) for place, item in enumerate(saved))
    return saved


def require_real(tensor: object, where: str) -> None:
    if isinstance(tensor, torch.Tensor) and tensor.is_meta:
        raise Mismatch(f"{where} is on the meta device: call om.parallelize before om.load")


def load_tensor(transaction: Transaction, target: torch.Tensor, saved: Unread, where: str) -> None:
    require_real(target, where)
    if target.shape != saved.shape:
        raise WrongShape(where, tuple(target.shape), saved.shape)
    source = placed(transaction, saved, target)
    transaction.protect(target)
    with torch.no_grad():
        target.copy_(source)


class Target:
    """A module to be loaded, and what its `state_dict` holds beforehand."""

    def __init__(self, module: nn.Module, where: str) -> None:
        self.module, self.where = module, where
        self.held: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
        self.held.update(module.named_buffers(remove_duplicate=False))
        with torch.no_grad():
            self.own: dict[str, Any] = module.state_dict()
        for key, item in self.own.items():
            require_real(item, inside(where, key))
        self.meshes = meshes_of(self.held)

    def tied(self) -> list[list[str]]:
        """The groups of keys that name one tensor."""
        groups: dict[Hashable, list[str]] = {}
        for key, item in self.own.items():
            if isinstance(item, torch.Tensor):
                groups.setdefault(identity(item), []).append(key)
        return [group for group in groups.values() if len(group) > 1]

    def load(
        self,
        transaction: Transaction,
        saved: Mapping[str, object],
        metadata: Mapping[str, object] | None,
        optional: Collection[str] = (),
        loader: Callable[[dict[str, Any]], object] | None = None,
    ) -> list[str]:
        """Returns the keys that the module had no use for. It may go without those of its own in `optional`."""
        state: OrderedDict[str, Any] = OrderedDict()
        for key, item in saved.items():
            # Extra state stays in this process, unless the module keeps it on a mesh.
            mesh = self.meshes[0] if self.meshes and not str(key).endswith("_extra_state") else None
            state[key] = placed(transaction, item, self.own.get(key), mesh)
        internals.set_state_metadata(state, metadata)
        self._protect(transaction)
        needed = [key for key in self.own if key not in saved and key not in optional]
        missing, unused = needed, [key for key in saved if key not in self.own]

        def note(module: nn.Module, keys: Any) -> None:
            """As the last hook, it sees what the others have left, and keeps `load_state_dict` from raising."""
            nonlocal missing, unused
            missing, unused = keys.missing_keys[:], keys.unexpected_keys[:]
            keys.missing_keys.clear()
            keys.unexpected_keys.clear()

        with nn.Module.register_load_state_dict_post_hook(self.module, note):
            try:
                (loader or self.module.load_state_dict)(state)
            except RuntimeError as error:
                if not str(error).startswith("Error(s) in loading state_dict"):
                    raise
                raise self._explained(str(error)) from None
        # torch names a missing tensor by its path, which a wrapper's hooks may make differ from its key.
        spared = {identity(item) for key in optional if isinstance(item := self.own[key], torch.Tensor)}
        missing = [
            key
            for key in missing
            if key not in optional and not (key in self.held and identity(self.held[key]) in spared)
        ]
        if needed and missing:
            raise Missing(inside(self.where, next((key for key in needed if key in missing), needed[0])))
        return [key for key in unused if key not in self.own]

    def _protect(self, transaction: Transaction) -> None:
        for module in self.module.modules():
            transaction.protect(vars(module))
        transaction.protect(self.held)
        for name, module in self.module.named_modules():
            if (key := inside(name, "_extra_state")) in self.own and _sets_extra_state(module):
                transaction.undo.callback(module.set_extra_state, mapped(self.own[key], lambda leaf: leaf))

    def _explained(self, message: str) -> Mismatch:
        if found := _SIZE_MISMATCH.search(message):
            saved, wanted = (tuple(map(int, re.findall(r"\d+", found[group]))) for group in (2, 3))
            return WrongShape(inside(self.where, found[1]), wanted, saved)
        return Mismatch(" ".join(message.split()[6:]).rstrip("."))


def _sets_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state
