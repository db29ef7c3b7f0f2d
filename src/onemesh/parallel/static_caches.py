"""Puts the static key and value caches of Hugging Face's transformers on the workers.

Such a cache makes its tensors with `torch.zeros`, which gives plain ones, and every write to those would fetch.
"""

from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat.after_import import after_import


def adapt() -> None:
    after_import("transformers.cache_utils", _adapt)


def _adapt(module: ModuleType) -> None:
    layer = getattr(module, "StaticLayer", None)
    if layer is None or (usual := getattr(layer, "lazy_initialization", None)) is None:
        return

    def lazy_initialization(self: Any, key_states: torch.Tensor, *args: object, **kwargs: object) -> None:
        # Dynamo cannot tell our tensors from plain ones, for which the result is the same either way.
        if not (is_dynamo_compiling() or isinstance(key_states, Tensor)) or not key_states.numel():
            return usual(self, key_states, *args, **kwargs)
        length, self.max_cache_len = self.max_cache_len, 0  # so that the controller never holds a whole cache
        usual(self, key_states, *args, **kwargs)
        self.max_cache_len = length
        self.keys, self.values = (
            _zeros(self.keys, key_states, length),
            _zeros(self.values, key_states, length),
        )
        if isinstance(getattr(self, "cumulative_length", None), torch.Tensor):
            count = self.cumulative_length
            self.cumulative_length = key_states.new_zeros(count.shape, dtype=count.dtype) + count

    layer.lazy_initialization = lazy_initialization


def _zeros(empty: torch.Tensor, states: torch.Tensor, length: int) -> torch.Tensor:
    """Like `empty` but for its length, with the batch and the heads split as those of `states` are."""
    like = states[:, :, :1, :1].expand(-1, -1, length, empty.shape[-1])
    return torch.zeros_like(like, dtype=empty.dtype, memory_format=torch.contiguous_format)
