"""Quantized files: FP8 weights are multiplied by their scales as they are read, and other kinds are refused."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from onemesh.checkpoint.index import Stored
from onemesh.checkpoint.modules import Mismatch
from onemesh.checkpoint.piece_files import Scale

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")  # those that may store plain FP8
_NOT_OF_WEIGHTS = ("input", "activation", "output", "k_scale", "v_scale", "q_scale")
_CURE = "load a checkpoint that is not quantized"


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def require_convertible(saved: torch.dtype, wanted: torch.dtype, where: str) -> None:
    """Whole numbers in place of floats are quantized weights, and floats in their place are yet to be quantized."""
    counter = wanted == torch.int64  # `.half()` on every entry of a file makes floats of these too.
    other_kind = saved.is_floating_point != wanted.is_floating_point or saved.is_complex != wanted.is_complex
    if other_kind and not counter:
        cure = f": if it is quantized, {_CURE}" if wanted.is_floating_point else ""
        raise Mismatch(f"{where} is {wanted}, but was saved as {saved}{cure}")


def with_scales(
    tensors: Mapping[str, Stored], config: Mapping[str, Any], own: Container[str]
) -> dict[str, Stored]:
    """The file as it was before it was quantized. `config` is its `quantization_config`; `own` has the model's keys."""
    method = config.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in config else "fp8")
    if method not in _METHODS or config.get("transform_config"):
        raise Mismatch(f"it is quantized with {method} in a way that om.load cannot undo: {_CURE}")
    siblings: dict[str, list[str]] = {}
    for key in tensors:
        siblings.setdefault(key.rpartition(".")[0], []).append(key)
    scales = {
        key: name
        for key, stored in tensors.items()
        for name in (f"{key}_scale", f"{key}_scale_inv", f"{key.removesuffix('weight')}scale_weight")
        if is_fp8(stored.dtype) and name in tensors
    }
    used = set(scales.values())
    result = {key: stored for key, stored in tensors.items() if key not in used}
    for key, stored in result.items():
        if key not in scales and not is_fp8(stored.dtype):
            continue
        for other in siblings[key.rpartition(".")[0]]:
            leaf = other.rpartition(".")[2]
            foreign = other not in used and other not in own and not any(w in leaf for w in _NOT_OF_WEIGHTS)
            if foreign and ("scale" in leaf or "zero" in leaf):
                raise Mismatch(f"{key} is quantized with {other}, which om.load cannot apply: {_CURE}")
        if key in scales:
            scale = tensors[scales[key]]
            blocks = _blocks(stored.shape, scale, _block_size(config))
            if blocks is None:
                found = f"{key} is {stored.shape} and {scales[key]} is {scale.shape} {scale.dtype}"
                raise Mismatch(f"{found}, and no config.json says which scale is for which block: {_CURE}")
            source = stored.sources[0]._replace(scale=Scale(scale.sources[0].file, scales[key], blocks))
            result[key] = replace(stored, dtype=torch.float32, sources=(source,))
        elif config:
            raise Mismatch(f"{key} is quantized, but its scales are missing")
    return result


def _block_size(config: Mapping[str, Any]) -> Sequence[int]:
    groups = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
    sizes = [config.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
    return next((size for size in sizes if isinstance(size, list)), ())


def _blocks(shape: tuple[int, ...], scale: Stored, declared: Sequence[int]) -> tuple[int, ...] | None:
    """How many elements share a scale along each dimension, if that is certain."""
    counts = scale.shape
    if math.prod(counts) == 1:
        counts = (1,) * len(shape)
    # One for each output channel, or for each of several stacked matrices.
    elif counts in (shape[:1], shape[:-1]):
        counts += (1,) * (len(shape) - len(counts))
    if len(counts) != len(shape) or not scale.dtype.is_floating_point or 0 in counts:
        return None
    blocks = []
    for size, count, given in zip(shape, counts, [*[0] * (len(shape) - len(declared)), *declared]):
        if given and math.ceil(size / given) == count:
            blocks.append(given)
        # The last block may be short, so only a power of two is taken for the size that was meant.
        elif count == 1 or (size % count == 0 and (size // count).bit_count() == 1):
            blocks.append(size // count)
        else:
            return None
    return tuple(blocks)
