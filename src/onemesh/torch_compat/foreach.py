"""Makes torch use `_foreach` ops on our tensors, which it would not choose for a subclass that says `cpu`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh.torch_compat import internals

_CHOSEN = "_groups_given_foreach"


Suits = Callable[[list[torch.Tensor]], bool]


def allow_in_clipping(kind: type[torch.Tensor]) -> None:
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(kind)


def prefer_in_optimizers(suits: Suits) -> None:
    """For each group that leaves the choice open, and whose parameters it `suits`."""
    register_optimizer_step_pre_hook(functools.partial(_choose_foreach, suits))
    register_optimizer_step_post_hook(_forget_choice)


def _choose_foreach(suits: Suits, optimizer: Optimizer, *_: object) -> None:
    modules = (sys.modules.get(kind.__module__) for kind in type(optimizer).__mro__)
    if any(map(internals.defaults_to_foreach, modules)):
        for group in optimizer.param_groups:
            if _is_open(group) and suits(group["params"]):
                group["foreach"] = True
                vars(optimizer).setdefault(_CHOSEN, []).append(group)


def _is_open(group: dict[str, Any]) -> bool:
    undecided = group.get("foreach", False) is None and group.get("fused") is None
    numbers = not any(map(torch.is_tensor, (group.get("lr"), *group.get("betas", ()))))
    return undecided and numbers and not group.get("differentiable")


def _forget_choice(optimizer: Optimizer, *_: object) -> None:
    """So that it is not saved with the optimizer's state."""
    for group in vars(optimizer).pop(_CHOSEN, ()):
        group["foreach"] = None
