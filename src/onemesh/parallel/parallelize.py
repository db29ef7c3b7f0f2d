"""`om.parallelize`: puts a model's tensors where its plan says, and hooks its calls."""

from typing import Any, TypeVar

import torch
from torch import nn

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, checked_mesh
from onemesh.parallel.data.gradients import Buckets
from onemesh.parallel.hooks import Hooks
from onemesh.parallel.meta_init import initialise, unset
from onemesh.parallel.plan import Choices, Plan, make_plan
from onemesh.parallel.structure import Part, is_stack, named_tensors, parts_of
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.sharded_parameters import PrefetchOrder, ShardedParameter, Unit
from onemesh.tensors.tensor import Tensor, redistributed
from onemesh.torch_compat import internals

Model = TypeVar("Model", bound=nn.Module)


def parallel_plan(
    model: nn.Module, mesh: DeviceMesh | None = None, placements: Choices | None = None
) -> Plan:
    """What `parallelize` would do with these arguments or, with no mesh, what it did. Print the result."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {type(model).__name__}.")
    if mesh is not None:
        return make_plan(model, checked_mesh(mesh), placements)
    if not hasattr(model, "_onemesh"):
        raise ValueError("This model has not been parallelized: give the mesh to plan for.")
    return _hooks(model).plan


def parallelize(model: Model, mesh: DeviceMesh, placements: Choices | None = None) -> Model:
    """Spread a model over a mesh, in place. Dimensions named dp, fsdp, tp, cp and pp choose how.

    `placements` maps patterns of parameter names to placements, over the automatic choice.
    """
    plan = parallel_plan(model, checked_mesh(mesh), placements)
    current_pool().attach(mesh)
    parts = list(parts_of(model))
    named = named_tensors(model)
    on_meta = [name for name, tensor in named.items() if tensor.is_meta]
    # Everything is sent before anything is changed, so that an error leaves the model as it was.
    parameters = {id(p): _distributed(p, plan.homes[name].stored) for name, p in model.named_parameters()}
    buffers: dict[int, Tensor] = {}
    for part in parts:
        for _, buffer in part.buffers():
            if id(buffer) not in buffers and buffer.layout == torch.strided:
                stage = plan.stages[plan.part_stages[part.name]]
                buffers[id(buffer)] = _distributed(buffer, Layout.replicated(stage, buffer.shape))
    for module in model.modules():
        if hasattr(module, "_onemesh"):
            _hooks(module).remove()
            delattr(module, "_onemesh")
        own = internals.own_tensors(module)[1]
        own.update({name: buffers[id(buffer)] for name, buffer in own.items() if id(buffer) in buffers})
    orders = _replace_parameters(parts, plan, parameters)
    if on_meta:
        named = named_tensors(model)
        initialise(model, {id(named[name]) for name in on_meta})
    model._onemesh = _add_hooks(model, parts, Hooks(plan, orders, on_meta))  # type: ignore[assignment]
    return model


def _hooks(model: Any) -> Hooks:
    return model._onemesh


def _distributed(tensor: torch.Tensor, layout: Layout) -> Tensor:
    if tensor.is_meta:
        return unset(layout, tensor.dtype)
    return redistributed(tensor.detach(), layout, current_pool())


def _replace_parameters(parts: list[Part], plan: Plan, sent: dict[int, Tensor]) -> list[PrefetchOrder]:
    """Each parameter stays the same object, so tied weights and existing optimizers stay as they are."""
    orders, buckets = [PrefetchOrder() for _ in plan.stages], Buckets()
    for part in parts:
        units: dict[bool, Unit] = {}
        for name, parameter in part.parameters():
            if (ours := sent.pop(id(parameter), None)) is None:
                continue
            home = plan.homes[name]
            gradient = None if parameter.grad is None else _distributed(parameter.grad, home.stored)
            ours.requires_grad = parameter.requires_grad
            ours.__dict__ = {**parameter.__dict__, **ours.__dict__, "_is_param": True}
            internals.swap(parameter, ours)
            parameter.grad = gradient
            assert isinstance(parameter, Tensor)
            buckets.watch(parameter)
            if home.stored != home.used:
                units[home.kept] = units.get(home.kept) or Unit(orders[home.stage], home.kept)
                ShardedParameter(parameter._node.storage, home.used, units[home.kept])
    return orders


def _add_hooks(model: nn.Module, parts: list[Part], hooks: Hooks) -> Hooks:
    for part in parts:
        module = part.module
        holds_stack = not part.whole and not is_stack(module) and any(map(is_stack, module.modules()))
        if module is model or holds_stack:
            hooks.add_to_model(module)
        if len(hooks.plan.stages) > 1 and part.whole and (names := [name for name, _ in part.parameters()]):
            # A layer whose weight is tied to an earlier one's runs where that weight is.
            largest = max(names, key=lambda name: model.get_parameter(name).numel())
            hooks.add_to_layer(module, hooks.plan.homes[largest].stage)
    return hooks
