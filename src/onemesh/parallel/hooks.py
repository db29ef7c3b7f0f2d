"""What runs before and after a parallelized model's calls: inputs are split or moved, and parameters gathered."""

import copy
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import NoReturn

import torch
from torch import nn

from onemesh.compiler.inlined import Placer, Shapes
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, present
from onemesh.parallel.arguments import Argument, Substitution
from onemesh.parallel.containers import Contents, with_tensors
from onemesh.parallel.data.inputs import can_be_batch, input_layout
from onemesh.parallel.expert import lists
from onemesh.parallel.plan import Plan
from onemesh.parallel.traced_hooks import Args, Arguments, Depth, Enter, Kwargs, Leave, Role
from onemesh.tensors import fallback
from onemesh.tensors.aliases import aliased
from onemesh.tensors.sharded_parameters import PrefetchOrder, forward
from onemesh.tensors.storage import Node, lock
from onemesh.tensors.tensor import Tensor, layout_of, unplaced
from onemesh.torch_compat import internals


@dataclass
class _Call:
    module: nn.Module
    frame: FrameType  # torch's, which runs the module
    has_batch: bool  # whether this call or one round it has found the batch
    is_mixture: bool = False
    substitutions: list[Substitution] = field(default_factory=list)

    def is_running(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.frame:
            frame = frame.f_back
        return frame is not None


class _Pass(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []  # the outermost first
        self.moved: dict[
            tuple[Node, DeviceMesh], Tensor
        ] = {}  # so that masks and the like move to a stage once


class Hooks:
    def __init__(self, model: nn.Module, plan: Plan, place_new: Callable[[nn.Module, "Hooks"], None]) -> None:
        """`place_new` is called when the model may have tensors that are `unplaced`."""
        self.plan, self.orders = plan, [PrefetchOrder() for _ in plan.stages]
        self.waste: fallback.Fallback | None = None  # of the plan, to be reported at a call
        self.additions = unplaced.additions  # when the model was last searched for new tensors
        self.depth, self._pass = Depth(), _Pass()
        self._model: Callable[[], nn.Module | None] = weakref.ref(model)
        self._place_new = place_new

    def __deepcopy__(self, memo: dict[int, object]) -> "Hooks":
        clone = memo[id(self)] = object.__new__(Hooks)
        vars(clone).update(vars(self), depth=Depth(), _pass=_Pass())
        clone.orders = copy.deepcopy(self.orders, memo)
        model = memo.get(id(self._model()))  # None if only a part of the model is being copied
        clone._model = weakref.ref(model) if isinstance(model, nn.Module) else lambda: None
        return clone

    def __reduce__(self) -> NoReturn:
        raise TypeError("A parallelized model cannot be pickled: use om.save, or pickle its state_dict().")

    def add(self, module: nn.Module, role: Role) -> None:
        if not any(
            isinstance(hook, Enter) and hook._hooks is self for hook in internals.forward_hooks(module)
        ):
            remove_hooks(module)
            batch = Placer(_split, self.plan.stages[0]) if role.takes_batch else None
            there = Placer(_as_rows if role.back else _on_stage, role.mesh) if role.mesh else None
            back = Placer(_as_rows, role.back) if role.back else None
            module.register_forward_pre_hook(Enter(self, role, batch, there), with_kwargs=True)
            module.register_forward_hook(Leave(self, role, batch, back), always_call=True)

    def enter(self, hook: Enter, module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments | None:
        calls = self._pass.calls
        while calls and not calls[-1].is_running():  # After Ctrl-C torch runs no hook.
            self._end_call(None)
        if not calls:
            self._begin_pass()
        call = _Call(module, sys._getframe(2), bool(calls) and calls[-1].has_batch)
        calls.append(call)
        self.depth.modules += 1
        forward.depth += 1
        if internals.transforms_active():  # Their tensors are split where they meet a weight.
            return None
        # A checkpointed module that runs again must get its arguments as it did before.
        if internals.backward_id() < 0:
            hook.looked = not call.has_batch
        arguments = (args, kwargs)
        if hook.looked and not call.has_batch:
            arguments = self._split_batch(call, arguments)
        if hook.role.mesh is not None:
            arguments = self._bring(call, arguments, hook.role)
        if hook.role.experts:
            call.is_mixture = True
            lists.begin(hook.role.experts)
        return arguments

    def leave(self, hook: Leave, module: nn.Module, result: object) -> object:
        calls = self._pass.calls
        if any(call.module is module for call in calls):  # An earlier hook may have raised before ours ran.
            while calls[-1].module is not module:
                self._end_call(None)
            self._end_call(result)
        if (mesh := hook.role.back) is None or internals.transforms_active():
            return None
        return with_tensors(result, lambda tensor: _as_rows(mesh, tensor, ()))

    def _begin_pass(self) -> None:
        model = self._model()
        if model is not None and self.additions != unplaced.additions and not internals.transforms_active():
            with lock:
                self._place_new(model, self)
        if self.waste:
            fallback.report(self.waste)
        forward.passes += 1
        if internals.backward_id() < 0:
            for order in self.orders:
                order.begin_pass()

    def _end_call(self, result: object) -> None:
        call = self._pass.calls.pop()
        self.depth.modules -= 1
        forward.depth -= 1
        if call.is_mixture:
            lists.end(result)
        if not self._pass.calls:
            self._pass.moved.clear()
            if internals.backward_id() < 0:
                for order in self.orders:
                    order.end_pass()
        for substitution in reversed(call.substitutions):
            substitution.end(result)

    def _split_batch(self, call: _Call, arguments: Arguments) -> Arguments:
        contents = Contents(arguments)
        if not any(map(can_be_batch, contents.tensors)):
            contents = Contents(arguments, any_object=True)
        shapes = [tensor.shape for tensor in contents.tensors if can_be_batch(tensor)]
        call.has_batch = bool(shapes)
        layouts = ((x, _batch_layout(self.plan.stages[0], x, shapes)) for x in contents.tensors)
        substitutes = {id(x): Argument.of(x, layout) for x, layout in layouts if layout is not None}
        return _substituted(call, contents, substitutes, arguments)

    def _bring(self, call: _Call, arguments: Arguments, role: Role) -> Arguments:
        assert role.mesh is not None
        layout_for = lists.as_rows if role.back else _stage_layout
        contents, substitutes, moved = Contents(arguments), {}, self._pass.moved
        for tensor in contents.tensors:
            if isinstance(tensor, Tensor) and (layout := layout_for(role.mesh, tensor)):
                key = (tensor._node, role.mesh)
                substitutes[id(tensor)] = argument = Argument.of(tensor, layout, moved.get(key))
                if not role.back:  # An expert's rows are its own, and need not be kept.
                    moved[key] = argument
        return _substituted(call, contents, substitutes, arguments)


def remove_hooks(module: nn.Module) -> None:
    internals.remove_forward_hooks(module, (Enter, Leave))


def _substituted(
    call: _Call, contents: Contents, substitutes: dict[int, Argument], arguments: Arguments
) -> Arguments:
    if not substitutes:
        return arguments
    call.substitutions.append(substitution := Substitution(contents, substitutes, kwargs=arguments[1]))
    return substitution.begin()


def _batch_layout(mesh: DeviceMesh, tensor: torch.Tensor, shapes: Shapes) -> Layout | None:
    """One that a pipeline's later stage has made stays there."""
    mesh = present(mesh)
    own = layout_of(tensor).mesh if isinstance(tensor, Tensor) else mesh
    is_stage = own.shape == mesh.shape and own.mesh_dim_names == mesh.mesh_dim_names
    return input_layout(own if is_stage and not {*own.workers} & {*mesh.workers} else mesh, tensor, shapes)


def _stage_layout(mesh: DeviceMesh, tensor: Tensor) -> Layout | None:
    layout, mesh = layout_of(tensor), present(mesh)
    return None if layout.mesh is mesh or internals.lazy_bits(tensor) else layout.on(mesh)


def _split(mesh: DeviceMesh, tensor: torch.Tensor, shapes: Shapes) -> torch.Tensor:
    layout = _batch_layout(mesh, tensor, shapes)
    return tensor if layout is None else aliased(tensor, layout)


def _on_stage(mesh: DeviceMesh, tensor: torch.Tensor, shapes: Shapes) -> torch.Tensor:
    layout = _stage_layout(mesh, tensor) if isinstance(tensor, Tensor) else None
    return tensor if layout is None else aliased(tensor, layout)


def _as_rows(mesh: DeviceMesh, tensor: torch.Tensor, shapes: Shapes) -> torch.Tensor:
    layout = lists.as_rows(mesh, tensor) if isinstance(tensor, Tensor) else None
    return tensor if layout is None else aliased(tensor, layout)
