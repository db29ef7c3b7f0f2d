"""What runs round the calls of a parallelized model and of its pipeline stages."""

import copy
import threading
from typing import Any

from torch import nn

from onemesh.nn import pipeline
from onemesh.nn.inputs import split_inputs
from onemesh.nn.plan import Plan
from onemesh.nn.unset import require_set
from onemesh.tensors import loans
from onemesh.tensors.calls import mapped
from onemesh.tensors.tensor import Tensor, layout_of, relaid
from onemesh.torch_private import version


class _Pass(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        # What has crossed to a stage in this pass, so that masks and the like cross once.
        self.crossed: dict[tuple[int, int, int], tuple[Tensor, Tensor]] = {}


class Hooks:
    def __init__(self, plan: Plan, orders: list[loans.Order], unset: list[str]) -> None:
        self.plan, self.orders = plan, orders
        self.handles: list[Any] = []
        self._unset = unset
        self._pass = _Pass()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hooks":
        twin = memo[id(self)] = Hooks(self.plan, copy.deepcopy(self.orders, memo), self._unset[:])
        twin.handles = copy.deepcopy(self.handles, memo)
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("A parallelized model cannot be pickled: use om.save, or pickle its state_dict().")

    def guard(self, module: nn.Module) -> None:
        """For the model, and for those of its modules that users call by themselves, such as an encoder."""
        self.handles.append(module.register_forward_pre_hook(self._enter, with_kwargs=True))
        self.handles.append(module.register_forward_hook(self._leave, always_call=True))

    def pin(self, module: nn.Module, stage: int) -> None:
        self.handles.append(module.register_forward_pre_hook(_Arrival(self, stage), with_kwargs=True))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._pass.depth += 1
        loans.forward.depth += 1
        if self._pass.depth > 1:
            return None
        if self._unset and getattr(module, "_onemesh", None) is self:
            require_set(module, self._unset)
            self._unset = []
        for order in self.orders:
            order.start()
        return split_inputs((args, kwargs), self.plan.stages[0])

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._pass.depth:
            self._pass.depth -= 1
            loans.forward.depth -= 1
        if not self._pass.depth:
            self._pass.crossed.clear()
            for order in self.orders:
                order.rest()

    def crossed(self, leaf: Any, stage: int) -> Any:
        mesh = self.plan.stages[stage]
        if not isinstance(leaf, Tensor) or (layout := layout_of(leaf)).mesh is mesh:
            return leaf
        key = (id(leaf), stage, 0 if leaf.is_inference() else version(leaf))
        if key in self._pass.crossed:
            return self._pass.crossed[key][1]
        moved = relaid(leaf, layout.on(mesh))
        if moved.grad_fn is not None and layout.mesh in self.plan.stages:
            back = self.plan.stages.index(layout.mesh)
            moved.grad_fn.register_hook(lambda *_: pipeline.arrive(back))
        # A copy with a gradient is not shared: a layer that is run again must build the same graph.
        if self._pass.depth and not moved.requires_grad:
            self._pass.crossed[key] = leaf, moved
        return moved


class _Arrival:
    """Brings a layer's arguments to its stage."""

    def __init__(self, hooks: Hooks, stage: int) -> None:
        self._hooks, self._stage = hooks, stage

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        arguments = mapped((args, kwargs), lambda leaf: self._hooks.crossed(leaf, self._stage))
        pipeline.arrive(self._stage)
        return arguments
