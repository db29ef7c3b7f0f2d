"""A tensor as text, and its layout as a picture."""

import sys

import torch

from onemesh import torch_private
from onemesh.tensors.tensor import Tensor, shown_layout


def show_layout(tensor: Tensor) -> None:
    """Draw which workers hold which indices, in the terminal or in Jupyter. Nothing is fetched or moved."""
    from rich.console import Console

    from onemesh.layout.picture import Picture

    if not isinstance(tensor, Tensor):
        raise TypeError(f"show_layout takes an onemesh tensor, not a {torch.typename(tensor)}.")
    picture = Picture(shown_layout(tensor), str(tensor.dtype).removeprefix("torch."))
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        sys.modules["IPython"].display.display(picture)
    else:
        Console().print(picture)


def text(tensor: Tensor) -> str:
    """Of a large tensor only the corners that torch would show are fetched."""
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
