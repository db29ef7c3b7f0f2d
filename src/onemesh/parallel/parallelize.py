"""`om.parallelize`: puts a model's tensors where its plan says, and hooks its calls."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from onemesh.compiler import dynamo
from onemesh.layout.batches import axes_named
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, checked_mesh
from onemesh.parallel import optimizers, static_caches
from onemesh.parallel.conversion import Wanted, convert
from onemesh.parallel.data import gradients
from onemesh.parallel.expert.hugging_face import install_router_hooks
from onemesh.parallel.hooks import Hooks, remove_hooks
from onemesh.parallel.plan import Choices, Home, Plan, extended, make_plan
from onemesh.parallel.structure import Part, is_stack, parts_of
from onemesh.parallel.traced_hooks import IN_MODEL, Enter, Role, in_models_only
from onemesh.runtime.controller.api import current_pool
from onemesh.tensors.fallback import Fallback
from onemesh.tensors.sharded_parameters import ShardedParameter, Unit
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, layout_of, unplaced
from onemesh.torch_compat import notices

Model = TypeVar("Model", bound=nn.Module)

_MANY_WEIGHTS = 1 << 20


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
    return model._onemesh.plan  # type: ignore[union-attr, return-value]


def parallelize(model: Model, mesh: DeviceMesh, placements: Choices | None = None) -> Model:
    """Spread a model over a mesh, in place. Dimensions named dp, fsdp, tp, cp, ep and pp choose how.

    `placements` maps patterns of parameter names to placements, over the automatic choice.
    """
    plan = parallel_plan(model, checked_mesh(mesh), placements)
    current_pool().attach(mesh)
    _adapt_torch()
    hooks = Hooks(model, plan, _place_new)
    _place(model, hooks, lambda tensor: True)
    for module in model.modules():
        vars(module).pop("_onemesh", None)
        remove_hooks(module)
    vars(model)["_onemesh"] = hooks
    hooks.waste = None if placements else _waste(plan)
    _add_hooks(model, hooks)
    install_router_hooks(model)
    return model


@functools.cache
def _adapt_torch() -> None:
    register_module_module_registration_hook(in_models_only(_note_module))
    register_module_parameter_registration_hook(in_models_only(_note_parameter))
    notices.on_insert(_note_module)
    notices.count_generator_saves()
    optimizers.adapt()
    static_caches.adapt()
    dynamo.take_over(Enter)
    # The same for plain tensors. Ours say `cpu` already, and stay on the workers, where `cpu()` would fetch them.
    nn.Module.cpu = functools.wraps(nn.Module.cpu)(lambda self: nn.Module.to(self, "cpu"))  # type: ignore[method-assign]


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _note_module(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if IN_MODEL in vars(parent) and module is not None and "_onemesh" not in vars(module):
        for inner in module.modules():
            vars(inner)[IN_MODEL] = True
        for tensor in _tensors(module):
            if not isinstance(tensor, Tensor):
                unplaced.add(tensor)


def _note_parameter(parent: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if IN_MODEL not in vars(parent) or tensor is None:
        return
    if not isinstance(tensor, Tensor):
        unplaced.add(tensor)
    elif isinstance(old := dict(parent.named_parameters(recurse=False)).get(name), Tensor):
        # It takes another's place, as in `load_state_dict(assign=True)`.
        gradients.watch(tensor)
        if old._node.current().spec.gathered_on_use:
            old._node.storage.parameter.pass_to(tensor._node)


def _place_new(model: nn.Module, hooks: Hooks) -> None:
    """For tensors that have been added since `parallelize`, such as adapters, or that have been resized."""
    additions = unplaced.additions
    lazy = any(map(nn.parameter.is_lazy, model.parameters()))
    if not lazy and any(tensor in unplaced.tensors for tensor in _tensors(model)):
        stay = (p for p in model.parameters() if isinstance(p, Tensor) and p not in unplaced.tensors)
        hooks.plan = extended(hooks.plan, model, {id(p): _home_of(p, hooks.plan) for p in stay})
        _place(model, hooks, unplaced.tensors.__contains__)
        _add_hooks(model, hooks)
    # Otherwise `functional_call` may be hiding a new one.
    if all(isinstance(p, Tensor) and isinstance(p, nn.Parameter) for p in model.parameters()):
        hooks.additions = additions


def _home_of(parameter: Tensor, plan: Plan) -> Home:
    stored = layout_of(parameter)
    stage = next((n for n, mesh in enumerate(plan.stages) if stored.mesh.workers[0] in mesh.workers), 0)
    if not parameter._node.current().spec.gathered_on_use:
        return Home(stage, stored, stored, True)
    sharded = parameter._node.storage.parameter
    return Home(stage, stored, sharded.layout, sharded.unit.kept)


def _homes(model: nn.Module, plan: Plan) -> dict[int, Home]:
    """By `id`, since a wrapper may give a parameter other names than its parts do."""
    return {id(parameter): plan.homes[name] for name, parameter in model.named_parameters()}


@torch.inference_mode(False)  # The model may be trained later.
def _place(model: nn.Module, hooks: Hooks, is_new: Callable[[torch.Tensor], bool]) -> None:
    plan, parts, homes = hooks.plan, list(parts_of(model)), _homes(model, hooks.plan)
    wanted = list(_wanted(parts, plan, homes, is_new))
    convert(model, wanted)
    for part in parts:
        _shard(part, hooks, homes, is_new)
    for _, tensor, _ in wanted:
        unplaced.tensors.pop(tensor, None)
    for module in model.modules():
        vars(module)[IN_MODEL] = True


def _wanted(
    parts: list[Part], plan: Plan, homes: dict[int, Home], is_new: Callable[[torch.Tensor], bool]
) -> Iterator[Wanted]:
    for part in parts:
        for name, parameter in part.parameters():
            if is_new(parameter):
                yield Wanted(name, parameter, layout := homes[id(parameter)].stored)
                if (gradient := parameter.grad) is not None and gradient.layout == torch.strided:
                    yield Wanted(f"{name}.grad", gradient, layout)
        others = dict(part.buffers())
        # Any other attribute may stay plain, unless it has no values.
        for path, module in (
            part.module.named_modules(prefix=part.name) if part.whole else [(part.name, part.module)]
        ):
            on_meta = {k: v for k, v in vars(module).items() if isinstance(v, torch.Tensor) and v.is_meta}
            others |= {f"{path}.{name}".lstrip("."): tensor for name, tensor in on_meta.items()}
        for name, tensor in others.items():
            if (
                is_new(tensor)
                and tensor.layout == torch.strided
                and tensor.is_leaf
                and not tensor.is_quantized
            ):
                yield Wanted(
                    name, tensor, Layout.replicated(plan.stages[plan.part_stages[part.name]], tensor.shape)
                )


def _shard(part: Part, hooks: Hooks, homes: dict[int, Home], is_new: Callable[[torch.Tensor], bool]) -> None:
    """The parameters of a part that are gathered for use form a unit, which new ones join."""
    parameters = [p for _, p in part.parameters() if isinstance(p, Tensor)]
    tables = {id(module.weight) for module in part.module.modules() if isinstance(module, nn.Embedding)}
    settled = (p._node.storage for p in parameters if not is_new(p))
    units = {s.parameter.unit.kept: s.parameter.unit for s in settled if s.value.spec.gathered_on_use}
    for parameter in filter(is_new, parameters):
        gradients.watch(parameter)
        home, node = homes[id(parameter)], parameter._node
        spec = node.current().spec
        at_home = isinstance(node, Storage) and spec.layout.holds(home.stored)
        if at_home and home.stored != home.used and not spec.gathered_on_use:
            units[home.kept] = units.get(home.kept) or Unit(hooks.orders[home.stage], home.kept)
            ShardedParameter(node.storage, home.used, units[home.kept], id(parameter) in tables)


def _add_hooks(model: nn.Module, hooks: Hooks) -> None:
    plan, homes = hooks.plan, _homes(model, hooks.plan)
    roles: dict[nn.Module, Role] = {}
    others = [module for module in model.modules() if module is not model and "_onemesh" in vars(module)]
    foreign = {inner for module in others for inner in module.modules()}  # in models of their own
    for part in parts_of(model):
        module, mesh = part.module, None
        parameters = list(module.parameters())
        if module in foreign or not (parameters or module is model):
            continue
        if len(plan.stages) > 1 and part.whole:
            # A layer whose weight is tied to an earlier one's runs where that weight is.
            mesh = plan.stages[homes[id(max(parameters, key=torch.numel))].stage]
        holds_stack = not part.whole and not is_stack(module) and any(map(is_stack, module.modules()))
        roles[module] = Role(module is model or holds_stack, mesh)
    for name, count in plan.mixtures.items():
        module = model.get_submodule(name)
        roles[module] = roles.get(module, Role())._replace(experts=count)
    for name, mesh in plan.experts.items():
        module = model.get_submodule(name)
        roles[module] = Role(False, mesh, plan.stages[homes[id(next(module.parameters()))].stage])
    for module, role in roles.items():
        hooks.add(module, role)


def _waste(plan: Plan) -> Fallback | None:
    """Where `tp` finds little to split, or `ep` nothing."""
    layouts = [home.used for home in {id(home): home for home in plan.homes.values()}.values()]
    total = sum(torch.Size(layout.shape).numel() for layout in layouts)
    ep = axes_named(plan.stages[0], "ep")
    if ep and total >= _MANY_WEIGHTS and not (plan.experts or any(ep[0] in x.split_axes for x in layouts)):
        reason = "has no experts that ep can find, so every worker holds all of it"
        return Fallback("The model", reason, "Use fsdp instead, or give parallelize placements")
    if not (tp := axes_named(plan.stages[0], "tp")):
        return None
    split = sum(torch.Size(layout.shape).numel() for layout in layouts if tp[0] in layout.split_axes)
    if total < _MANY_WEIGHTS or 4 * split >= total:
        return None
    reason = f"is mostly repeated on every worker, since tp splits only {split / total:.0%} of its weights"
    return Fallback("The model", reason, "Use dp or fsdp instead, or give parallelize placements")
