"""The functions that stand in Dynamo's graph for the parts of a training step that it cannot trace.

Each does the real thing when it is run, so a graph may always be cut at them.
"""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer, lr_scheduler

from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

_OPTIM = os.path.dirname(torch.optim.__file__) + os.sep
# Optimizers and schedulers by `id`, since a graph can hold only numbers.
owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def backward(loss: torch.Tensor) -> None:
    loss.backward()


def clip(parameters: Sequence[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
    first = parameters[0]
    if internals.is_fake(first):
        dtypes = (parameter.dtype.to_real() for parameter in parameters if parameter.requires_grad)
        return first.new_empty((), dtype=functools.reduce(torch.promote_types, {*dtypes} or {torch.float32}))
    norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
    # With no gradient at all it is a plain zero, which a graph cannot give.
    return norm if any(p.grad is not None for p in parameters) else first.new_zeros((), dtype=norm.dtype)


def clear(parameters: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A module's `zero_grad`. Dynamo wants a tensor of every call that it is allowed."""
    if internals.is_fake(parameters[0]):
        return parameters[0].new_empty(0)
    for parameter in parameters:
        parameter.grad = None
    return None


def zero_grad(optimizer: int) -> None:
    owners[optimizer].zero_grad()


def update(optimizer: int) -> None:
    owners[optimizer].step()


def schedule(scheduler: int) -> None:
    owners[scheduler].step()


ALL = frozenset({backward, clip, clear, zero_grad, update, schedule})


def marker_of(owner: object, method: str) -> Callable[[int], None] | None:
    """What stands for a call of `owner.method()`, if anything may."""
    marker: Callable[[int], None] | None = None
    if isinstance(owner, lr_scheduler.LRScheduler):
        marker = schedule if method == "step" and is_torchs(owner, "step") else None
    elif isinstance(owner, Optimizer) and method == "step":
        marker = (
            update
            if is_plain_adam(owner) and all(isinstance(p, Tensor) for p in parameters_of(owner))
            else None
        )
    elif isinstance(owner, Optimizer) and method == "zero_grad":
        marker = zero_grad if has_plain_zero_grad(owner) else None
    if marker:
        owners[id(owner)] = owner
    return marker


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs(owner: object, method: str) -> bool:
    """Whether its class and the method are torch's own. A scheduler wraps its optimizer's step, to count the calls."""
    code = getattr(getattr(owner, method), "__code__", None)
    is_own = code is not None and code.co_filename.startswith(_OPTIM)
    return is_own and type(owner).__module__.startswith("torch.optim.")


def has_plain_zero_grad(optimizer: Optimizer) -> bool:
    return type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(optimizer)


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether its step does nothing but what the fused kernel does."""
    if type(optimizer) not in (Adam, AdamW) or not is_torchs(optimizer, "step"):
        return False
    if internals.has_foreign_step_hooks(optimizer) or hasattr(optimizer, "found_inf"):
        return False
    return not any(
        group["differentiable"]
        or group["capturable"]
        or not all(isinstance(x, int | float) for x in numbers_of(group))
        for group in optimizer.param_groups
    )


def numbers_of(group: dict[str, Any]) -> tuple[Any, ...]:
    return group["lr"], *group["betas"], group["weight_decay"], group["eps"]


def containers_of(owner: object) -> list[object]:
    """What its marker reads or changes. Traced code that uses any of it would see it as it was before the graph."""
    if isinstance(owner, lr_scheduler.LRScheduler):
        return [*(x for x in vars(owner).values() if isinstance(x, list)), *owner.optimizer.param_groups]
    assert isinstance(owner, Optimizer)
    groups, states = owner.param_groups, list(owner.state.values())
    counts = [state["step"] for state in states if "step" in state]
    return [groups, *groups, *(group["params"] for group in groups), owner.state, *states, *counts]
