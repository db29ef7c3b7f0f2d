"""Registers the "onemesh" backend on `import onemesh`, for where the `torch.backends` entry point has not."""

from _onemesh_backend import register
from onemesh.torch_compat.after_import import after_import


def register_with_torch() -> None:
    """Now, or when torch is imported. Entry points are missed without an install, and can be turned off."""
    after_import("torch", lambda _: register())
