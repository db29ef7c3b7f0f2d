"""`om.load`: checks all of a checkpoint against the state, and only then fills the state from it."""

import errno
import os
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onemesh.checkpoint import index, ordinary, piece_files, trees
from onemesh.checkpoint.index import Fill, Index, Stored
from onemesh.checkpoint.piece_files import fingerprint, require_visible
from onemesh.errors import InputError
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import whole_box
from onemesh.runtime.protocol.commands import PerRank
from onemesh.tensors import spmd
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, layout_of

# New pieces exist beside the old ones until a whole batch is read.
_BATCH_BYTES = 1 << 28


def load(state: object, path: str | os.PathLike[str]) -> None:
    """Fill `state` in place from a checkpoint, on whatever meshes its tensors are now. Sets the random state.

    `path` may also be an ordinary safetensors file, or a folder of them, with the weights of one module.
    """
    if not (isinstance(state, MutableMapping) or trees.is_stateful(state)):
        raise TypeError(
            f"load takes a dict of modules, optimizers, tensors and plain values, not {type(state).__name__}."
        )
    folder = Path(path).absolute()
    if not (folder / index.NAME).exists():
        if not (files := ordinary.files_at(folder)):
            raise FileNotFoundError(errno.ENOENT, "No checkpoint is here", str(folder))
        fills = ordinary.fills_for(state, files)
        for mesh in _meshes(fills):
            require_visible(mesh, files)
        _fill(fills)
        return
    matching = _Matching(folder, index.read_index(folder))
    matching.match(state, matching.index.state, "", None)
    _verify(matching)
    random = matching.decoded(matching.index.random)
    _fill(matching.fills)
    for action in matching.actions:
        action()
    trees.set_random_state(random)


def _meshes(fills: list[Fill]) -> list[DeviceMesh]:
    return list(dict.fromkeys(target.device_mesh for target, _ in fills if isinstance(target, Tensor)))


def _verify(matching: "_Matching") -> None:
    files, meshes = matching.index.files, _meshes(matching.fills)
    if missing := [path for path in files if not os.path.isfile(path)]:
        raise InputError(f"The checkpoint is damaged: {missing[0]} is missing.")
    paths = list(files)
    found = require_visible(meshes[0], paths, paths) if meshes else dict(zip(paths, map(fingerprint, paths)))
    for mesh in meshes[1:]:
        require_visible(mesh, paths)
    for path, expected in files.items():
        if found[path] != expected:
            raise InputError(
                f"The checkpoint is damaged: {path} does not have the size and checksum that were saved."
            )


class _Matching:
    """Walks the state and the saved tree together, and notes what to do. It changes nothing."""

    def __init__(self, folder: Path, saved: Index) -> None:
        self.folder, self.index = folder, saved
        self.fills: list[Fill] = []
        self.actions: list[Callable[[], object]] = []

    def decoded(self, tree: object) -> Any:
        return trees.decoded(tree, lambda key: _read_here(self.index.tensors[key]))

    def match(self, target: Any, tree: object, where: str, assign: Callable[[object], None] | None) -> None:
        if isinstance(target, torch.Tensor):
            self._tensor(target, self.index.tensors[self._content(tree, "tensor", where)], where)
        elif isinstance(target, nn.Module):
            self._module(target, self._entries(tree, where), where)
        elif isinstance(target, torch.optim.Optimizer):
            self._optimizer(target, where, *self._content(tree, "optimizer", where))
        elif isinstance(target, torch.Generator):
            self._content(tree, "generator", where)
            self.actions.append(lambda: target.set_state(self.decoded(tree)))
        elif trees.is_stateful(target):
            self._require(target.state_dict(), self._entries(tree, where), where)
            self.actions.append(lambda: target.load_state_dict(self.decoded(tree)))
        elif assign is not None and not _holds_objects(target):
            self.actions.append(lambda: assign(self.decoded(tree)))
        elif isinstance(target, Mapping):
            self._require(target, entries := self._entries(tree, where), where)
            for key, item in target.items():
                self.match(item, entries[key], trees.inside(where, key), partial(_assign, target, key))
        else:
            items = tree if isinstance(tree, list) else self._content(tree, "tuple", where)
            if len(items) != len(target):
                raise self._mismatch(f"{where} has {len(target)} items, but was saved with {len(items)}")
            copy = target if isinstance(target, list) else list(target)
            for place, item in enumerate(items):
                self.match(target[place], item, trees.inside(where, place), partial(_assign, copy, place))
            if copy is not target and assign is not None:
                self.actions.append(lambda: assign(tuple(copy)))

    def _mismatch(self, cause: str) -> InputError:
        return InputError(f"The checkpoint {self.folder} does not match the state: {cause}.")

    def _content(self, tree: object, kind: str, where: str) -> Any:
        if not isinstance(tree, dict) or kind not in tree:
            raise self._mismatch(f"{where or 'the state'} was not saved as a {kind}")
        return tree[kind]

    def _entries(self, tree: object, where: str) -> dict[Any, object]:
        return {self.decoded(key): item for key, item in self._content(tree, "dict", where)}

    def _require(self, wanted: Iterable[object], entries: Container[object], where: str) -> None:
        if missing := [key for key in wanted if key not in entries]:
            raise self._mismatch(f"{trees.inside(where, missing[0])} was not saved")

    def _tensor(self, target: torch.Tensor, stored: Stored, where: str) -> None:
        if target.is_meta:
            raise self._mismatch(f"{where} is on the meta device: call om.parallelize first")
        if (target.shape, target.dtype) != (stored.shape, stored.dtype):
            found = f"{where} is {tuple(target.shape)} {target.dtype}"
            raise self._mismatch(f"{found}, but was saved as {stored.shape} {stored.dtype}")
        self.fills.append((target, stored))

    def _module(self, module: nn.Module, entries: dict[str, object], where: str) -> None:
        own = module.state_dict()
        self._require(own, entries, where)
        if extra := [key for key in entries if key not in own]:
            name = trees.inside(where, extra[0])
            raise self._mismatch(f"{name} was saved, but the module does not have it")
        # What a state_dict has beyond parameters and buffers may be a copy, so it goes the module's own way.
        held: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
        held.update(module.named_buffers(remove_duplicate=False))
        for key in filter(held.__contains__, own):
            self.match(held[key], entries[key], trees.inside(where, key), None)
        if rest := own.keys() - held.keys():
            self.actions.append(
                lambda: module.load_state_dict({k: self.decoded(entries[k]) for k in rest}, strict=False)
            )

    def _optimizer(
        self, optimizer: torch.optim.Optimizer, where: str, kind: str, shapes: object, tree: object
    ) -> None:
        groups = [group["params"] for group in optimizer.param_groups]
        if kind != type(optimizer).__name__:
            raise self._mismatch(f"{where} is {type(optimizer).__name__}, but was saved as {kind}")
        if shapes != [[list(p.shape) for p in group] for group in groups]:
            raise self._mismatch(f"{where} was saved with other parameters")
        parameters = [p for group in groups for p in group]
        entries = self._entries(tree, where)
        states = {
            place: self._entries(own, where) for place, own in self._entries(entries["state"], where).items()
        }

        def restore() -> None:
            fills: list[Fill] = []

            def made(parameter: torch.Tensor, name: str, key: str) -> torch.Tensor:
                stored = self.index.tensors[key]
                if name == "step" or (not stored.shape and parameter.ndim):
                    return _read_here(stored)
                fills.append((parameter.new_empty(stored.shape, dtype=stored.dtype), stored))
                return fills[-1][0]

            optimizer.state.clear()
            state = {
                place: {
                    name: trees.decoded(item, partial(made, parameters[place], name))
                    for name, item in own.items()
                }
                for place, own in states.items()
            }
            _fill(fills)
            optimizer.load_state_dict({"state": state, "param_groups": self.decoded(entries["param_groups"])})

        self.actions.append(torch.no_grad()(restore))


def _assign(container: Any, key: object, value: object) -> None:
    container[key] = value


def _holds_objects(value: object) -> bool:
    """Whether anything in it is filled in place. The rest is replaced whole."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_objects, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor | torch.Generator) or trees.is_stateful(value)


def _read_here(stored: Stored) -> torch.Tensor:
    return piece_files.read([(whole_box(stored.shape), stored.dtype, stored.sources)], torch.device("cpu"))[0]


@torch.no_grad()
def _fill(fills: Sequence[Fill]) -> None:
    """Each worker reads only its own box."""
    batches: dict[DeviceMesh, list[list[tuple[Tensor, Stored]]]] = {}
    room: dict[DeviceMesh, int] = {}
    seen = set()
    for target, stored in fills:
        if not isinstance(target, Tensor):
            target.copy_(_read_here(stored))
        elif target._node not in seen:
            seen.add(target._node)
            if room.get(mesh := target.device_mesh, 0) <= 0:
                batches.setdefault(mesh, []).append([])
                room[mesh] = _BATCH_BYTES
            batches[mesh][-1].append((target, stored))
            room[mesh] -= target.numel() * target.element_size()
    for mesh, own in batches.items():
        for batch in own:
            _fill_batch(mesh, batch)


def _fill_batch(mesh: DeviceMesh, batch: Sequence[tuple[Tensor, Stored]]) -> None:
    outputs = [(layout_of(target).reduced(), target.dtype) for target, _ in batch]
    boxes = [
        [(layout.box(rank), dtype, stored.sources) for (layout, dtype), (_, stored) in zip(outputs, batch)]
        for rank in range(mesh.size)
    ]
    results = spmd.launch(piece_files.read_task, mesh, PerRank(boxes), outputs=outputs)
    spmd.collect(piece_files.look_task, mesh, [], [], *results).result()  # Raises if a read has failed.
    for (target, _), result in zip(batch, results):
        node, value = target._node, result._node.current()
        spec = node.storage.value.spec
        if isinstance(node, Storage) and spec.strides == value.spec.strides and not spec.layout.partial:
            # Replaced rather than written to, so that it also works on the result of a failed op.
            value.spec = spec
            node.drop_views()
            node.value = value
            torch.autograd.graph.increment_version(target)
        else:
            target.copy_(result)
