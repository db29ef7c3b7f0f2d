"""Remembers what the objects of a state hold in the controller, and puts that back into the very same objects."""

import copy
import enum
import functools
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from onemesh.checkpoint import trees
from onemesh.layout.mesh import DeviceMesh
from onemesh.tensors.storage import Node
from onemesh.tensors.tensor import Tensor, wrap

_UNCHANGING = (
    *(type(None), int, float, complex, str, bytes, frozenset, range, enum.Enum, PurePath, np.generic),
    *(torch.dtype, torch.device, DeviceMesh),
)


class Remembered:
    """`tensors` are those on workers, whose values are not kept here."""

    def __init__(self, state: object) -> None:
        self.tensors: list[tuple[Tensor, Node]] = []
        self._leaves: list[torch.Tensor] = []
        self._seen: dict[int, object] = {}
        self._undo: list[Callable[[], object]] = []
        self._reload: list[Callable[[], object]] = []
        self._random = trees.random_state()
        self._walk(state, "the state", strict=True)

    def restore(self) -> None:
        """Once the storages are back."""
        self.restore_objects()
        for reload in self._reload:
            reload()
        trees.set_random_state(self._random)

    def restore_objects(self) -> None:
        """The part that runs no op. Gradients are cleared."""
        for undo in self._undo:
            undo()
        for tensor, node in self.tensors:
            if tensor._node is not node:
                tensor.data = wrap(node)
        for leaf in self._leaves:
            leaf.grad = None

    def _walk(self, thing: Any, where: str, strict: bool) -> None:
        """Inside a module or an optimizer, what is not understood is left alone, as `state_dict` leaves it."""
        if isinstance(thing, _UNCHANGING) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, torch.Tensor):
            self._tensor(thing, where)
        elif isinstance(thing, np.ndarray):
            if thing.flags.writeable:
                self._undo.append(functools.partial(np.copyto, thing, thing.copy()))
        elif isinstance(thing, torch.Generator):
            self._undo.append(functools.partial(thing.set_state, thing.get_state()))
        elif isinstance(thing, nn.Module | torch.optim.Optimizer):
            self._walk(vars(thing), where, strict=False)
            if isinstance(thing, nn.Module) and type(thing).get_extra_state is not nn.Module.get_extra_state:
                self._reloaded(thing.set_extra_state, thing.get_extra_state(), where)
        elif trees.is_stateful(thing):
            self._reloaded(thing.load_state_dict, thing.state_dict(), where)
        elif isinstance(thing, Mapping | list | tuple | set | deque):
            self._container(thing, where, strict)
        elif strict:
            raise TypeError(
                f"{where} is a {type(thing).__name__}, which a snapshot cannot hold: it takes tensors, plain values, "
                "and objects with state_dict and load_state_dict."
            )

    def _tensor(self, tensor: torch.Tensor, where: str) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            self._leaves.append(tensor)
        if isinstance(tensor, Tensor):
            self.tensors.append((tensor, tensor._node))
        elif tensor.layout == torch.strided and not (tensor.is_meta or 0 in tensor.stride()):
            self._undo.append(functools.partial(_write, tensor, tensor.detach().clone()))

    def _container(self, container: Any, where: str, strict: bool) -> None:
        pairs = list(container.items() if isinstance(container, Mapping) else enumerate(container))
        if isinstance(container, MutableMapping | list | set | deque):
            contents = dict(pairs) if isinstance(container, Mapping) else list(container)
            self._undo.append(functools.partial(trees.refill, container, contents))
        for key, item in pairs:
            self._walk(item, f"{where}[{key!r}]" if isinstance(key, str | int) else where, strict)

    def _reloaded(self, load: Callable[[Any], object], state: object, where: str) -> None:
        self._walk(state, where, strict=False)
        self._reload.append(lambda: load(copy.copy(state)))


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.shape == values.shape and tensor.dtype == values.dtype:
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(values)
    else:
        tensor.data = values.clone()
