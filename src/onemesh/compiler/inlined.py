"""The functions that Dynamo may trace into, which put a change of layout into its graph as one call.

The rest of onemesh ends a graph. Traced code must stay simple enough for Dynamo, and reach the rest only through
the functions of `IN_GRAPH`.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node, map_arg

from onemesh.compiler.steps import markers
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.placements import Partial, Placement, Replicate, Shard
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat.internals import is_fake, write_count

Shapes = Sequence[Sequence[int]]
Place = Callable[[DeviceMesh, torch.Tensor, Shapes], torch.Tensor]
# A mesh and a placement as constants, which a graph can hold.
_MeshCode = tuple[str, tuple[int, ...], tuple[int, ...], tuple[str, ...] | None]
_PlacementCode = int | str | None

# A graph can hold a number, but not a function or a mesh.
_places: list[tuple[Place, DeviceMesh]] = []


class Placer:
    """`function(mesh, tensor, shapes)` gives a tensor's alias in some layout. `shapes` are of all that come with it.

    It is called when a graph is recorded, so it must depend on nothing else.
    """

    def __init__(self, function: Place, mesh: DeviceMesh) -> None:
        if (function, mesh) not in _places:
            _places.append((function, mesh))
        self.number = _places.index((function, mesh))

    def __call__(self, arguments: object) -> None:
        """For use under Dynamo: marks the tensors in the graph, where `use_placed` finds them."""
        tensors = _tensors_in(arguments)
        shapes = tuple([tuple(tensor.shape) for tensor in tensors])
        for tensor in tensors:
            _placed(tensor, self.number, shapes)


def _tensors_in(argument: object) -> list[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        return [argument]
    if isinstance(argument, dict):
        argument = list(argument.values())
    if isinstance(argument, (list, tuple)):  # Dynamo cannot trace `list | tuple`.
        return [tensor for item in argument for tensor in _tensors_in(item)]
    return []


def _placed(tensor: torch.Tensor, number: int, shapes: Shapes, written: bool = False) -> torch.Tensor:
    if is_fake(tensor):
        result = tensor.detach()
        result.version_when_placed = write_count(tensor)  # type: ignore[attr-defined]
        return result
    function, mesh = _places[number]
    # Nothing would carry a write's gradient back to a plain tensor.
    return tensor if written and not isinstance(tensor, Tensor) else function(mesh, tensor, shapes)


def use_placed(graph: GraphModule) -> None:
    """Give the ops after each mark the placed tensor. The user's Python never sees it, and keeps its containers."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            placed: dict[Node, Node] = {}
            for node in module.graph.nodes:
                marked = node.args[0] if node.target is _placed else None
                if node.op != "output":
                    node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: placed.get(x, x))  # noqa: B023
                if isinstance(marked, Node):
                    placed[marked], fake = node, node.meta["example_value"]
                    node.kwargs = {"written": write_count(fake) != fake.version_when_placed}
            module.recompile()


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


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if error_if_nonfinite or not listed:
        end_graph()
    return markers.clip(listed, max_norm, norm_type)


def zero_grad(module: torch.nn.Module, set_to_none: bool = True) -> None:
    listed = list(module.parameters())
    if not set_to_none or not listed:
        end_graph()
    markers.clear(listed)


def end_graph() -> None:
    """Dynamo cannot trace this, so it leaves to the caller the function that it was tracing in place of another."""
    threading.get_native_id()


IN_GRAPH = [_placed, _redistributed, markers.clip, markers.clear]
STAND_INS = {torch.nn.utils.clip_grad_norm_: clip_grad_norm_, torch.nn.Module.zero_grad: zero_grad}
