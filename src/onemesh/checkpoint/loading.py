"""`om.load`: fills a state from a checkpoint, all of it or nothing. `transaction.py` says how."""

import os
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onemesh.checkpoint import folders, index, trees
from onemesh.checkpoint.index import Index
from onemesh.checkpoint.modules import Mismatch, Missing, Target, load_tensor, meshes_of, placed
from onemesh.checkpoint.piece_files import fingerprint, require_visible
from onemesh.checkpoint.saving import wait_for
from onemesh.checkpoint.transaction import Transaction, Unread, all_or_nothing
from onemesh.checkpoint.weights import load_weights
from onemesh.errors import InputError
from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import mapped
from onemesh.torch_compat import internals


def load(state: object, path: str | os.PathLike[str]) -> None:
    """Fill `state` in place from a checkpoint, on whatever meshes its tensors are now. Sets the random state.

    `path` may also have a model's weights: a safetensors file, a folder of them, or a name on the Hugging Face hub.
    """
    if not (isinstance(state, MutableMapping) or trees.is_stateful(state)):
        raise TypeError(
            f"load takes a dict of modules, optimizers, tensors and plain values, not {type(state).__name__}."
        )
    local = Path(path).expanduser().absolute()
    wait_for(local)
    is_name = not str(path).startswith("~") and folders.is_hub_name(path, state)
    folder = folders.downloaded(str(path)) if is_name else local
    if not (folder / index.NAME).exists():
        load_weights(state, folder)
        return
    matching = _Matching(index.read_index(folder))
    try:
        matching.match(state, matching.index.state, "", None)
        _verify(matching.index, list(dict.fromkeys(matching.meshes)))
        random = matching.decoded(matching.index.random)
        with all_or_nothing() as transaction:
            while matching.actions:  # Each is dropped once done, with any copies of old values that it holds.
                matching.actions.pop(0)(transaction)
    except Mismatch as mismatch:
        raise InputError(f"The checkpoint {folder} does not match the state: {mismatch}.") from None
    trees.set_random_state(random)


def _verify(saved: Index, meshes: list[DeviceMesh]) -> None:
    if missing := [path for path in saved.files if not os.path.isfile(path)]:
        raise InputError(f"The checkpoint is damaged: {missing[0]} is missing.")
    paths = list(saved.files)
    found = require_visible(meshes[0], paths, paths) if meshes else dict(zip(paths, map(fingerprint, paths)))
    for mesh in meshes[1:]:
        require_visible(mesh, paths)
    for path, expected in saved.files.items():
        if found[path] != expected:
            raise InputError(
                f"The checkpoint is damaged: {path} does not have the size and checksum that were saved."
            )


class _Matching:
    """Walks the state and the saved tree together, and notes what to do. It changes nothing."""

    def __init__(self, saved: Index) -> None:
        self.index = saved
        self.tensors = {key: Unread.of(stored) for key, stored in saved.tensors.items()}
        self.meshes: list[DeviceMesh] = []
        self.actions: list[Callable[[Transaction], object]] = []

    def decoded(self, tree: object, unread: bool = False) -> Any:
        """With `unread`, each tensor is left as an `Unread`."""
        return trees.decoded(
            tree, lambda key: self.tensors[key].plain(), self.tensors.get if unread else None
        )

    def match(self, target: Any, tree: object, where: str, assign: "_Assign | None") -> None:
        if isinstance(target, torch.Tensor):
            saved = self.tensors[_content(tree, "tensor", where)]
            _require_dtype(target, saved, where)
            self.meshes += meshes_of(target)
            self.actions.append(lambda transaction: load_tensor(transaction, target, saved, where))
        elif isinstance(target, nn.Module):
            self._module(Target(target, where), tree)
        elif isinstance(target, torch.optim.Optimizer):
            self._optimizer(target, where, *_content(tree, "optimizer", where))
        elif isinstance(target, torch.Generator):
            _content(tree, "generator", where)
            self._restorable(target.set_state, target.get_state(), tree)
        elif trees.is_stateful(target):
            _require(own := target.state_dict(), self._entries(tree, where), where)
            self._restorable(target.load_state_dict, own, tree)
        elif assign is not None and not _holds_objects(target):
            self.actions.append(
                lambda transaction: assign(transaction, _like(transaction, target, self.decoded(tree)))
            )
        elif isinstance(target, Mapping):
            _require(target, entries := self._entries(tree, where), where)
            for key, item in target.items():
                self.match(item, entries[key], trees.inside(where, key), partial(_assign, target, key))
        else:
            items = tree if isinstance(tree, list) else _content(tree, "tuple", where)
            if len(items) != len(target):
                raise Mismatch(f"{where} has {len(target)} items, but was saved with {len(items)}")
            copy = target if isinstance(target, list) else list(target)
            for place, item in enumerate(items):
                self.match(target[place], item, trees.inside(where, place), partial(_assign, copy, place))
            if copy is not target and assign is not None:
                self.actions.append(
                    lambda transaction: assign(transaction, trees.tuple_like(type(target), copy))
                )

    def _entries(self, tree: object, where: str) -> dict[Any, object]:
        return {self.decoded(key): item for key, item in _content(tree, "dict", where)}

    def _restorable(self, restore: Callable[[Any], object], own: object, tree: object) -> None:
        """For an object that has the state `own`, and takes another through `restore`."""
        self.meshes += meshes_of(own)

        def action(transaction: Transaction) -> None:
            saved = placed(transaction, self.decoded(tree, unread=True), own)
            transaction.protect(own)
            transaction.undo.callback(restore, mapped(own, lambda leaf: leaf))
            restore(saved)

        self.actions.append(action)

    def _module(self, target: Target, tree: object) -> None:
        for key, item in self._entries(tree, target.where).items():
            if key in target.held and isinstance(item, dict) and "tensor" in item:
                _require_dtype(
                    target.own.get(key), self.tensors[item["tensor"]], trees.inside(target.where, key)
                )
        self.meshes += target.meshes

        def action(transaction: Transaction) -> None:
            saved = self.decoded(tree, unread=True)
            # A checkpoint that names no versions is taken to be of the modules as they are now.
            metadata = internals.state_metadata(saved) or internals.state_metadata(target.own)
            if unused := target.load(transaction, saved, metadata):
                raise Mismatch(
                    f"{trees.inside(target.where, unused[0])} was saved, but the module does not have it"
                )

        self.actions.append(action)

    def _optimizer(
        self, optimizer: torch.optim.Optimizer, where: str, kind: str, shapes: object, tree: object
    ) -> None:
        groups = [group["params"] for group in optimizer.param_groups]
        if kind != type(optimizer).__name__:
            raise Mismatch(f"{where} is {type(optimizer).__name__}, but was saved as {kind}")
        if shapes != [[list(p.shape) for p in group] for group in groups]:
            raise Mismatch(f"{where} was saved with other parameters")
        parameters = [p for group in groups for p in group]
        self.meshes += meshes_of(parameters)

        def action(transaction: Transaction) -> None:
            def beside(parameter: torch.Tensor, name: str, leaf: object) -> object:
                number = name == "step" or (isinstance(leaf, Unread) and not leaf.shape and parameter.ndim)
                return placed(transaction, leaf, None if number else parameter)

            saved = self.decoded(tree, unread=True)
            state = {
                place: {
                    name: mapped(item, partial(beside, parameters[place], name)) for name, item in own.items()
                }
                for place, own in saved.pop("state").items()
            }
            # torch replaces an optimizer's tensors, and writes to none.
            transaction.protect(vars(optimizer), tensors=False)
            optimizer.load_state_dict({"state": state, **placed(transaction, saved, None)})

        self.actions.append(action)


_Assign = Callable[[Transaction, object], None]


def _assign(container: Any, key: object, transaction: Transaction, value: object) -> None:
    transaction.undo.callback(container.__setitem__, key, container[key])
    container[key] = value


def _like(transaction: Transaction, own: Any, saved: Any) -> object:
    """A list, a set or a mapping is filled in place, so that it keeps its class and every name for it holds."""
    if id(own) in transaction.filled:  # The state has it twice.
        return saved
    if isinstance(own, MutableMapping) and isinstance(saved, Mapping):
        blank = getattr(own, "default_factory", None) or (lambda: None)
        saved = {
            key: _like(transaction, own[key] if key in own else blank(), item) for key, item in saved.items()
        }
    elif not (isinstance(own, list | set) and isinstance(saved, list | set) and isinstance(own, type(saved))):
        return (
            trees.tuple_like(type(own), saved) if isinstance(own, tuple) and type(saved) is tuple else saved
        )
    transaction.undo.callback(trees.refill, own, dict(own) if isinstance(own, Mapping) else list(own))
    trees.refill(transaction.filled.setdefault(id(own), own), saved)
    return own


def _content(tree: object, kind: str, where: str) -> Any:
    if not isinstance(tree, dict) or kind not in tree:
        raise Mismatch(f"{where or 'the state'} was not saved as a {kind}")
    return tree[kind]


def _require(wanted: Iterable[object], entries: Container[object], where: str) -> None:
    if missing := [key for key in wanted if key not in entries]:
        raise Missing(trees.inside(where, missing[0]))


def _require_dtype(target: object, saved: Unread, where: str) -> None:
    if isinstance(target, torch.Tensor) and target.dtype != saved.dtype:
        raise Mismatch(f"{where} is {target.dtype}, but was saved as {saved.dtype}")


def _holds_objects(value: object) -> bool:
    """Whether anything in it is filled in place. The rest is replaced whole."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_objects, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor | torch.Generator) or trees.is_stateful(value)
