"""The functions that Dynamo may trace into, which put a change of layout into its graph as one call.

The rest of onemesh ends a graph. Traced code must stay simple enough for Dynamo, and reach the rest only through
the functions of `IN_GRAPH`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.placements import Partial, Placement, Replicate, Shard
from onemesh.torch_compat.internals import is_fake

T = TypeVar("T")
Shapes = Sequence[Sequence[int]]
Place = Callable[[DeviceMesh, torch.Tensor, Shapes], torch.Tensor]
# A mesh and a placement as constants, which a graph can hold.
_MeshCode = tuple[str, tuple[int, ...], tuple[int, ...], tuple[str, ...] | None]
_PlacementCode = int | str | None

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

    def __call__(self, arguments: T) -> T:
        """For use under Dynamo: the arguments, with each tensor placed."""
        tensors: list[torch.Tensor] = []
        _mapped(arguments, tensors.append)
        shapes = tuple([tuple(tensor.shape) for tensor in tensors])
        placed: list[torch.Tensor] = []
        for place, tensor in enumerate(tensors):
            repeats = [placed[before] for before in range(place) if tensors[before] is tensor]
            placed.append(repeats[0] if repeats else _placed(tensor, self.number, shapes))
        return _mapped(arguments, lambda _: placed.pop(0))


def _mapped(argument: object, convert: Callable[[torch.Tensor], object]) -> Any:
    if isinstance(argument, torch.Tensor):
        return convert(argument)
    if type(argument) is tuple or type(argument) is list:
        return type(argument)([_mapped(item, convert) for item in argument])
    if type(argument) is dict:
        return {key: _mapped(item, convert) for key, item in argument.items()}
    return argument


def _placed(tensor: torch.Tensor, number: int, shapes: Shapes) -> torch.Tensor:
    function, mesh = _places[number]
    return tensor.cpu() if is_fake(tensor) else function(mesh, tensor, shapes)


def redistribute(
    tensor: torch.Tensor, device_mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None
) -> torch.Tensor:
    """`Tensor.redistribute`, with arguments that a graph can hold."""
    mesh = None
    if device_mesh is not None:
        mesh = device_mesh.device_type, device_mesh.shape, device_mesh.workers, device_mesh.mesh_dim_names
    codes = None if placements is None else tuple([_code(placement) for placement in placements])
    return _redistributed(tensor, mesh, codes)


def _code(placement: Placement) -> _PlacementCode:
    if isinstance(placement, Shard):
        return placement.dim
    if isinstance(placement, Partial):
        return placement.op
    if not isinstance(placement, Replicate):
        raise TypeError(f"placements must be a list of Shard, Replicate or Partial, but has {placement}.")
    return None


def _placement(code: _PlacementCode) -> Placement:
    return Replicate() if code is None else Partial(code) if isinstance(code, str) else Shard(code)


def _redistributed(
    tensor: Any, mesh: _MeshCode | None, codes: Sequence[_PlacementCode] | None
) -> torch.Tensor:
    if is_fake(tensor):
        return tensor.clone()
    device_mesh = None
    if mesh is not None:
        device_type, shape, workers, names = mesh
        device_mesh = DeviceMesh(device_type, np.reshape(workers, shape), names)
    placements = None if codes is None else [_placement(code) for code in codes]
    return tensor.redistribute(device_mesh, placements)


IN_GRAPH = [_placed, _redistributed]
