"""Tensors of a model that was built on the meta device: each worker makes and initialises only its own piece."""

import math
from collections.abc import Collection

import torch
from torch import nn

from onemesh.layout.layout import Layout
from onemesh.ops.creation import kernels
from onemesh.ops.creation.factories import created
from onemesh.parallel.structure import named_tensors
from onemesh.tensors.tensor import Tensor


def _sentinel(dtype: torch.dtype) -> float | int:
    """A value that no initialiser writes. Booleans have none."""
    if dtype == torch.bool:
        return 0
    return math.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def unset(layout: Layout, dtype: torch.dtype) -> Tensor:
    return created(kernels.full, layout, dtype, _sentinel(dtype))


def initialise(model: nn.Module, fresh: Collection[int]) -> None:
    """Run the model's own initialisers, where they would write only to the tensors whose `id` is in `fresh`."""

    def only_fresh(module: nn.Module) -> bool:
        parameters = list(module.parameters())
        tensors = (*parameters, *module.buffers())
        return all(id(p) in fresh for p in parameters) and any(id(t) in fresh for t in tensors)

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        # Parents come last, as they do in a constructor. The last two names are Hugging Face's and timm's.
        names = ("reset_parameters", "_reset_parameters", "initialize_weights", "init_weights")
        found = [name for name in names[: 4 if module is model else 2] if hasattr(module, name)]
        if found and only_fresh(module):
            getattr(module, found[0])()

    with torch.no_grad():
        visit(model)


def require_set(model: nn.Module, names: Collection[str]) -> None:
    """Before the first call: a tensor that nothing has filled would give a wrong answer."""
    tensors = named_tensors(model)
    flags = {}
    for name in names:
        if isinstance(tensor := tensors.get(name), Tensor) and tensor.numel():
            value, sentinel = tensor.detach(), _sentinel(tensor.dtype)
            untouched = value.isnan() if math.isnan(sentinel) else value == sentinel
            flags[name] = untouched.all().to_torch_async()  # type: ignore[attr-defined]
    if empty := [name for name, flag in flags.items() if flag.result()]:
        raise RuntimeError(
            f"{', '.join(empty[:5])}{' and more' * (len(empty) > 5)} came from the meta device, and the model has no "
            "initialiser for them. Fill them with om.load or torch.nn.init before the first call."
        )
