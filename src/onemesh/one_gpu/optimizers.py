"""Makes torch's optimizers use `_foreach` ops on a mesh of GPUs, as they would for parameters that say `cuda`."""

import sys
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onemesh.one_gpu.residence import on_gpus
from onemesh.torch_compat import internals

_CHOSEN = "_groups_given_foreach"


def adapt() -> None:
    register_optimizer_step_pre_hook(_choose_foreach)
    register_optimizer_step_post_hook(_forget_choice)


def _choose_foreach(optimizer: Optimizer, *_: object) -> None:
    modules = (sys.modules.get(kind.__module__) for kind in type(optimizer).__mro__)
    if any(map(internals.defaults_to_foreach, modules)):
        for group in filter(_suits_foreach, optimizer.param_groups):
            group["foreach"] = True
            vars(optimizer).setdefault(_CHOSEN, []).append(group)


def _suits_foreach(group: dict[str, Any]) -> bool:
    undecided = group.get("foreach", False) is None and group.get("fused") is None
    numbers = not any(map(torch.is_tensor, (group.get("lr"), *group.get("betas", ()))))
    return undecided and numbers and not group.get("differentiable") and all(map(on_gpus, group["params"]))


def _forget_choice(optimizer: Optimizer, *_: object) -> None:
    """So that it is not saved with the optimizer's state."""
    for group in vars(optimizer).pop(_CHOSEN, ()):
        group["foreach"] = None
