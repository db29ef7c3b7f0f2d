"""What runs before and after a parallelized model's calls: inputs are split or moved, and parameters gathered."""

import copy
from typing import NoReturn

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from onemesh.compiler.inlined import Placer, Shapes
from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import mapped
from onemesh.parallel.data.inputs import split_input, split_inputs
from onemesh.parallel.meta_init import require_set
from onemesh.parallel.plan import Plan
from onemesh.parallel.traced_hooks import Args, Arguments, Enter, EnterStage, ForwardPass, Kwargs, Leave
from onemesh.tensors import sharded_parameters
from onemesh.tensors.tensor import Tensor, layout_of, redistributed
from onemesh.torch_compat.internals import version


class Hooks:
    def __init__(self, plan: Plan, orders: list[sharded_parameters.PrefetchOrder], unset: list[str]) -> None:
        self.plan, self.orders = plan, orders
        self.handles: list[RemovableHandle] = []
        self.unset = unset  # the tensors from the meta device, until the first call has checked them
        self.current = ForwardPass()

    def __deepcopy__(self, memo: dict[int, object]) -> "Hooks":
        clone = memo[id(self)] = Hooks(self.plan, copy.deepcopy(self.orders, memo), self.unset[:])
        clone.handles = copy.deepcopy(self.handles, memo)
        return clone

    def __reduce__(self) -> NoReturn:
        raise TypeError("A parallelized model cannot be pickled: use om.save, or pickle its state_dict().")

    def add_to_model(self, module: nn.Module) -> None:
        """For the model, and for those of its modules that users call by themselves, such as an encoder."""
        enter = Enter(self, Placer(split_input, self.plan.stages[0]))
        self.handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
        self.handles.append(module.register_forward_hook(Leave(self), always_call=True))

    def add_to_layer(self, module: nn.Module, stage: int) -> None:
        hook = EnterStage(self, stage, Placer(_on_stage, self.plan.stages[stage]))
        self.handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None:
        if root := getattr(module, "_onemesh", None) is self:
            # After Ctrl-C torch runs no hook, so the last pass may never have left.
            sharded_parameters.forward.depth -= self.current.depth
            self.current.depth = 0
        self.current.depth += 1
        sharded_parameters.forward.depth += 1
        if self.current.depth > 1:
            return None
        if self.unset and root:
            require_set(module, self.unset)
            self.unset = []
        for order in self.orders:
            order.begin_pass()
        return split_inputs((args, kwargs), self.plan.stages[0])

    def leave(self) -> None:
        if self.current.depth:
            self.current.depth -= 1
            sharded_parameters.forward.depth -= 1
        if not self.current.depth:
            self.current.moved.clear()
            for order in self.orders:
                order.end_pass()

    def enter_stage(self, stage: int, arguments: Arguments) -> Arguments:
        return mapped(arguments, lambda leaf: self._moved(leaf, stage))

    def _moved(self, leaf: object, stage: int) -> object:
        mesh = self.plan.stages[stage]
        if not isinstance(leaf, Tensor) or (layout := layout_of(leaf)).mesh is mesh:
            return leaf
        key = (id(leaf), stage, 0 if leaf.is_inference() else version(leaf))
        if key in self.current.moved:
            return self.current.moved[key][1]
        moved = redistributed(leaf, layout.on(mesh))
        # A copy with a gradient is not shared: a layer that is run again must build the same graph.
        if self.current.depth and not moved.requires_grad:
            self.current.moved[key] = leaf, moved
        return moved


def _on_stage(mesh: DeviceMesh, tensor: torch.Tensor, shapes: Shapes) -> torch.Tensor:
    if not isinstance(tensor, Tensor) or layout_of(tensor).mesh is mesh:
        return tensor
    return redistributed(tensor, layout_of(tensor).on(mesh))
