"""`show_layout`: a tensor's layout as a picture."""

import sys

import torch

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
