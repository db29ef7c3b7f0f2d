"""`t_`, `unsqueeze_` and their kin, where autograd keeps a record of views.

For a tensor subclass, autograd makes a view again by repeating the op on its base. That goes wrong once either has
changed shape in place. So the Python object is instead handed a new view, and the record stays true of the old one.
"""

from collections.abc import Callable
from typing import Any

import torch

from onemesh import torch_private


def in_place(name: str) -> Callable[..., Any]:
    """The in-place form of the view method `name`."""
    usual, view = getattr(torch.Tensor, f"{name}_"), getattr(torch.Tensor, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _recorded(self):
            return usual(self, *args, **kwargs)
        with torch.enable_grad():
            other = view(self, *args, **kwargs)
        torch_private.swap_natives(self, other)
        self._node, other._node = other._node, self._node
        return self

    return method


def _recorded(x: torch.Tensor) -> bool:
    if torch.is_inference_mode_enabled() or torch_private.tracing() or x.retains_grad:
        return False
    is_view, held = torch_private.is_view(x), torch_private.holders(x) > 0
    return is_view or held if x.grad_fn is not None else is_view and not held and not x.requires_grad
