"""For meta tensors that their history leaves unset: the model's own initialisers, where those are sure to be meant."""

import contextlib
from collections.abc import Mapping

import torch
from torch import nn

from onemesh.layout.layout import Layout
from onemesh.parallel.meta_init.replay import materialised
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.unset import Unset
from onemesh.torch_compat import internals, meta_device

# The last two are for a whole model, and are Hugging Face's and timm's.
_NAMES = ("reset_parameters", "_reset_parameters", "initialize_weights", "init_weights")


def with_values(model: nn.Module, wanted: Mapping[str, tuple[torch.Tensor, Layout]]) -> dict[str, Tensor]:
    """As `materialised`. Initialisers then run on the meta tensors, and count only for those that are still unset."""
    made = materialised(wanted)
    unset = {name: pair for name, pair in wanted.items() if isinstance(made[name]._node.current(), Unset)}
    libraries = {type(module).__module__.partition(".")[0] for module in model.modules()}
    unseen = {name: tensor for name, (tensor, _) in unset.items() if not meta_device.is_watched(tensor)}
    # Of a model that was built before onemesh was imported, only a library's constructors are known.
    if not unset or (unseen and not libraries <= {"torch", "transformers"}):
        return made
    writes = {name: internals.version(tensor) for name, tensor in unseen.items()}
    for tensor in unseen.values():
        meta_device.watch(tensor)
    with torch.no_grad(), contextlib.suppress(RuntimeError):  # One that reads a value cannot run here.
        _initialise(model, _NAMES, torchs_too=bool(unseen))
        if "transformers" not in libraries:
            for name, before in writes.items():
                if internals.version(unseen[name]) != 2 * before:  # Something else has written to it too.
                    del unset[name]
        made |= materialised(unset)
    return made


def _initialise(module: nn.Module, names: tuple[str, ...], torchs_too: bool) -> None:
    """Parents come last, as in a constructor. torch's layers run theirs when they are made, so that is on record."""
    for child in module.children():
        _initialise(child, _NAMES[:2], torchs_too)
    found = [getattr(module, name) for name in names if hasattr(module, name)]
    is_torchs = bool(found) and getattr(found[0], "__module__", "").startswith("torch.")
    if found and (torchs_too or not is_torchs) and all(p.is_meta for p in module.parameters()):
        found[0]()
