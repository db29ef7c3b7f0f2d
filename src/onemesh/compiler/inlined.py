"""The little of onemesh that Dynamo traces: what puts a change of layout into its graph as one call.

All else of ours ends a graph. Code here must stay simple enough for Dynamo, and call nothing of ours but `_placed`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.placements import Partial, Replicate, Shard
from onemesh.torch_compat.internals import is_fake

Place = Callable[[DeviceMesh, torch.Tensor, Any], torch.Tensor]

# A graph can hold a number, but not a function or a mesh.
_places: list[tuple[Place, DeviceMesh]] = []


class Placer:
    """`function(mesh, tensor, shapes)` gives a tensor's value in some layout. `shapes` are of all that come with it.

    It is called when a graph is recorded, so it must depend on nothing else.
    """

    def __init__(self, function: Place, mesh: DeviceMesh) -> None:
        if (function, mesh) not in _places:
            _places.append((function, mesh))
        self.number = _places.index((function, mesh))

    def __call__(self, arguments: Any) -> Any:
        """For use under Dynamo: the arguments, with each tensor placed."""
        tensors: list[torch.Tensor] = []
        _mapped(arguments, tensors.append)
        shapes = tuple([tuple(tensor.shape) for tensor in tensors])
        placed: list[torch.Tensor] = []
        for place, tensor in enumerate(tensors):
            twins = [placed[before] for before in range(place) if tensors[before] is tensor]
            placed.append(twins[0] if twins else _placed(tensor, self.number, shapes))
        return _mapped(arguments, lambda _: placed.pop(0))


def _mapped(argument: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(argument, torch.Tensor):
        return convert(argument)
    if type(argument) is tuple or type(argument) is list:
        return type(argument)([_mapped(item, convert) for item in argument])
    if type(argument) is dict:
        return {key: _mapped(item, convert) for key, item in argument.items()}
    return argument


def _placed(tensor: torch.Tensor, number: int, shapes: Any) -> torch.Tensor:
    function, mesh = _places[number]
    return tensor.cpu() if is_fake(tensor) else function(mesh, tensor, shapes)


def redistribute(tensor: torch.Tensor, device_mesh: Any = None, placements: Any = None) -> torch.Tensor:
    """`Tensor.redistribute`, with arguments that a graph can hold."""
    mesh = device_mesh
    if mesh is not None:
        mesh = mesh.device_type, mesh.shape, mesh.workers, mesh.mesh_dim_names
    if placements is not None:
        placements = tuple([_word(placement) for placement in placements])
    return _redistributed(tensor, mesh, placements)


def _word(placement: Any) -> int | str | None:
    if isinstance(placement, Shard):
        return placement.dim
    if isinstance(placement, Partial):
        return placement.op
    if not isinstance(placement, Replicate):
        raise TypeError(f"placements must be a list of Shard, Replicate or Partial, but has {placement}.")
    return None


def _redistributed(tensor: Any, mesh: Any, words: Any) -> torch.Tensor:
    if is_fake(tensor):
        return tensor.clone()
    if mesh is not None:
        device_type, shape, workers, names = mesh
        mesh = DeviceMesh(device_type, np.reshape(workers, shape), names)
    placements = words and [
        Replicate() if word is None else Partial(word) if isinstance(word, str) else Shard(word)
        for word in words
    ]
    return tensor.redistribute(mesh, placements)


IN_GRAPH = [_placed, _redistributed]
