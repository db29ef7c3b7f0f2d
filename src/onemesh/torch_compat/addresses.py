"""What the libraries that save models do with a tensor's address, and the patch of safetensors' writer."""

import functools
from collections.abc import Callable
from types import FrameType, ModuleType

import torch

from onemesh.torch_compat.after_import import after_import

# Each of these packages finds tied weights with its own copy of some of these functions. None reads the bytes.
_PACKAGES = {"accelerate", "huggingface_hub", "peft", "safetensors", "transformers"}
_COMPARING = {
    "_end_ptr",
    "_filter_shared_not_shared",
    "_find_disjoint",
    "_find_identical",
    "_is_complete",
    "get_torch_storage_size",
    "id_tensor_storage",
    "storage_ptr",
    "storage_size",
}


def only_compares(caller: FrameType) -> bool:
    """Whether a caller of `data_ptr` or `untyped_storage` is known to want only an address or a size."""
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return package in _PACKAGES and caller.f_code.co_name in _COMPARING


def _fetching(usual: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(usual)
    def read(tensor: torch.Tensor, *args: object) -> object:
        return usual(tensor.cpu(), *args)

    return read


def _patch_writer(module: ModuleType) -> None:
    for name in ("_to_ndarray", "_tobytes"):  # from version 0.8, and before it
        if hasattr(module, name):
            setattr(module, name, _fetching(getattr(module, name)))


def fetch_for_safetensors() -> None:
    """safetensors copies a tensor from a GPU, for as long as it writes one file. Make it copy ours too."""
    after_import("safetensors.torch", _patch_writer)
