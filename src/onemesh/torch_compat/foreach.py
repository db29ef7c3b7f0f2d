"""Makes torch use `_foreach` and fused ops on our tensors, which it would not choose for a subclass that says `cpu`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh.torch_compat import internals

_CHOSEN = "_options_chosen"


Suits = Callable[[list[torch.Tensor]], bool]


def allow_in_clipping(kind: type[torch.Tensor]) -> None:
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(kind)


def prefer_in_optimizers(suits: Suits) -> None:
    """For each group that leaves the choice open, and whose parameters it `suits`."""
    _prefer("foreach", lambda optimizer, parameters: _has_foreach(optimizer) and suits(parameters))


def prefer_fused(suits: Callable[[Optimizer, list[torch.Tensor]], bool]) -> None:
    _prefer("fused", suits)


def _has_foreach(optimizer: Optimizer) -> bool:
    modules = (sys.modules.get(kind.__module__) for kind in type(optimizer).__mro__)
    return any(map(internals.defaults_to_foreach, modules))


def _prefer(option: str, suits: Callable[[Optimizer, list[torch.Tensor]], bool]) -> None:
    def choose(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            if _is_open(group) and suits(optimizer, group["params"]):
                group[option] = True
                vars(optimizer).setdefault(_CHOSEN, []).append((group, option))

    register_optimizer_step_pre_hook(choose)
    register_optimizer_step_post_hook(_forget_choice)


def _is_open(group: dict[str, Any]) -> bool:
    undecided = group.get("foreach", False) is None and group.get("fused") is None
    numbers = not any(map(torch.is_tensor, (group.get("lr"), *group.get("betas", ()))))
    return undecided and numbers and not (group.get("differentiable") or group.get("capturable"))


def _forget_choice(optimizer: Optimizer, *_: object) -> None:
    """So that it is not saved with the optimizer's state."""
    for group, option in vars(optimizer).pop(_CHOSEN, ()):
        group[option] = None
        if option == "fused":  # Unlike the loop, it would let a later backward pass use the changed values.
            torch.autograd.graph.increment_version([p for p in group["params"] if p.grad is not None])
