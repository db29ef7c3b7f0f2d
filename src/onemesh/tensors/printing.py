"""A tensor as text. Of a large one only the corners that torch would show are fetched."""

import torch

from onemesh import torch_private
from onemesh.tensors.tensor import Tensor


def text(tensor: Tensor) -> str:
    notes = [f"placements={list(tensor.placements)}"]
    if tensor.grad_fn is not None:
        notes.append(f"grad_fn=<{type(tensor.grad_fn).__name__}>")
    elif tensor.requires_grad:
        notes.append("requires_grad=True")
    options, shown = torch_private.print_options(), tensor.detach()
    if tensor.numel() <= options.threshold:
        body = repr(shown.to_torch())  # type: ignore[attr-defined]
    else:
        edge = options.edgeitems
        for dim, size in enumerate(tensor.shape):
            if size > 2 * edge + 1:
                # One index more than is shown makes torch write its ellipsis.
                shown = torch.cat([shown.narrow(dim, 0, edge + 1), shown.narrow(dim, size - edge, edge)], dim)
        with torch_private.summarised():
            body = repr(shown.to_torch())  # type: ignore[attr-defined]
    return f"{body[:-1]}, {', '.join(notes)})"
