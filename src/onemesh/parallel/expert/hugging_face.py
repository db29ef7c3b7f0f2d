"""Lets a mixture from Hugging Face's transformers compile whole with its auxiliary loss."""

import sys

from torch import nn


def install_router_hooks(model: nn.Module) -> None:
    """The model would do so at its first call, under a lock, at which Dynamo gives up on its `forward` for good."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    install = getattr(capturing, "maybe_install_capturing_hooks", None)
    for module in model.modules() if install else ():
        collects = getattr(getattr(module, "config", None), "output_router_logits", False)
        if collects and getattr(module, "base_model", None) is module:
            install(module)  # type: ignore[misc]
