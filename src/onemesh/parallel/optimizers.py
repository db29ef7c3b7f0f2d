"""Keeps an optimizer's state beside its parameters on the workers, also where it was made or loaded elsewhere,
and has it update small parameters together.
"""

import functools
import math
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from onemesh.tensors.tensor import Tensor, layout_of, redistributed
from onemesh.torch_compat import foreach

# A CPU updates a piece of this many elements in the time that the controller needs for its commands. Larger ones
# gain from being updated one by one, while they are in the cache.
_SMALL_PIECE = 1 << 15


@functools.cache
def adapt() -> None:
    register_optimizer_step_pre_hook(_place_state)
    foreach.prefer_in_optimizers(_suit_foreach)
    usual = Optimizer.load_state_dict

    @functools.wraps(usual)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        usual(self, state_dict)
        _place_state(self)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def _suit_foreach(parameters: list[torch.Tensor]) -> bool:
    """Not if two share memory, since the order of their updates then changes the result."""
    ours = [parameter for parameter in parameters if isinstance(parameter, Tensor)]
    elements = sum([math.prod(layout_of(parameter).largest_shape) for parameter in ours])
    storages = {id(parameter._node.storage) for parameter in ours}
    return len(storages) == len(parameters) and elements < _SMALL_PIECE * len(ours)


def _place_state(optimizer: Optimizer, *_: object) -> None:
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Tensor) or not isinstance(state, dict):
            continue
        layout = layout_of(parameter)
        for name, value in state.items():
            if not isinstance(value, torch.Tensor):
                continue
            if isinstance(value, Tensor) and layout_of(value).mesh is layout.mesh:
                continue
            if value.ndim and value.shape == layout.shape and value.layout == torch.strided:
                state[name] = redistributed(value, layout, parameter._node.storage.value.pool)
            elif not value.is_cpu:  # A fused optimizer's `step` lies on the card that the parameter has left.
                state[name] = value.cpu()
