"""Counter-based random numbers: a value depends on its key and its global row-major index alone."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from importlib import import_module, resources

import torch

from onemesh.devices.kernel_cache import NoCompiler
from onemesh.devices.nvrtc import load_cuda
from onemesh.layout.spans import Box

# The order of the enumeration in native/philox.h. The Bernoulli kinds go by the logarithm of the item size.
_UNIFORM32, _NORMAL32, _UNIFORM64, _NORMAL64, _INTEGER, _BERNOULLI8 = range(6)
_PARAMETERS = struct.Struct("4d2Q")
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def draw(
    kind: str,
    key: int,
    shape: Sequence[int],
    box: Box,
    dtype: torch.dtype,
    device: torch.device | str,
    a: float = 0,
    b: float = 1,
) -> torch.Tensor:
    """The contiguous piece `box` of a random tensor of `shape`.

    `kind` is "uniform" in [a, b), "normal" with mean a and standard deviation b, "integer" in [a, b), or
    "bernoulli" with probability a. `box` has (start, stop) ranges for each dimension.
    """
    if dtype.is_complex:
        if kind not in ("uniform", "normal"):
            return draw(kind, key, shape, box, dtype.to_real(), device, a, b).to(dtype)
        # As in torch: both parts get the range or the mean, and they share the variance.
        b = b / math.sqrt(2) if kind == "normal" else b
        parts = draw(kind, key, (*shape, 2), (*box, ((0, 2),)), dtype.to_real(), device, a, b)
        return torch.view_as_complex(parts)
    code, drawn_dtype, parameters = _recipe(kind, dtype, a, b)
    local_shape, walk = _describe(tuple(shape), tuple(map(tuple, box)))
    out = torch.empty(local_shape, dtype=drawn_dtype, device=device)
    if out.numel():
        _fill(out, walk, key, code, parameters)
    return out if drawn_dtype == dtype else out.to(dtype)


@lru_cache(maxsize=256, typed=True)
def _recipe(kind: str, dtype: torch.dtype, a: float, b: float) -> tuple[int, torch.dtype, bytes]:
    """The native kind, the dtype that it writes, and its packed parameters."""
    if kind == "integer":
        low, high = int(a), int(b)
        if not 0 < high - low <= 2**64:
            raise ValueError(f"random integers need low < high, but low is {a} and high is {b}.")
        return _INTEGER, torch.int64, _PARAMETERS.pack(0, 0, 0, 0, low % 2**64, (high - low) % 2**64)
    if kind == "bernoulli":
        if not 0 <= a <= 1:
            raise ValueError(f"a probability must be in [0, 1], but it is {a}.")
        words = round(a * 2**32)
        one = torch.ones(1, dtype=dtype, device="cpu").view(_WORDS[dtype.itemsize]).item() if words else 0
        code = _BERNOULLI8 + dtype.itemsize.bit_length() - 1
        return code, dtype, _PARAMETERS.pack(0, 0, 0, 0, one, max(words - 1, 0))
    if kind not in ("uniform", "normal"):
        raise ValueError(f"unknown kind {kind!r}: choose uniform, normal, integer or bernoulli.")
    if not dtype.is_floating_point:
        raise TypeError(f"{kind} random numbers need a floating-point or complex dtype, not {dtype}.")
    wide = dtype == torch.float64
    drawn_dtype = torch.float64 if wide else torch.float32
    if kind == "normal":
        if not b >= 0:
            raise ValueError(f"a standard deviation must not be negative, but it is {b}.")
        return _NORMAL64 if wide else _NORMAL32, drawn_dtype, _PARAMETERS.pack(a, b, 0, 0, 0, 0)
    largest = torch.finfo(dtype).max
    if not (-largest <= a <= b <= largest and b - a <= torch.finfo(drawn_dtype).max):
        raise ValueError(f"[{a}, {b}) is not a range that {dtype} can hold.")
    parameters = _PARAMETERS.pack(a, b - a, *_innermost(a, b, dtype), 0, 0)
    return _UNIFORM64 if wide else _UNIFORM32, drawn_dtype, parameters


def _innermost(a: float, b: float, dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest value of `dtype` in [a, b); the nearest to a, if there is none."""
    ends = torch.tensor([a, b], dtype=dtype, device="cpu")
    inward = torch.nextafter(ends, ends.new_tensor([math.inf, -math.inf]))
    # b is left out as `dtype` rounds it too, since that is how `x < b` compares.
    nearest, above, high = ends[0].item(), *inward.tolist()
    low = nearest if nearest >= a else above
    return (low, high) if low <= high else (nearest, nearest)


@lru_cache(maxsize=1024)
def _describe(shape: tuple[int, ...], box: Box) -> tuple[tuple[int, ...], bytes]:
    """The local shape, and the box as native/philox.h reads it, with runs made as long as they can be."""
    if len(box) != len(shape) or any(
        not 0 <= start <= stop <= size for size, ranges in zip(shape, box) for start, stop in ranges
    ):
        raise ValueError(f"box {box} does not lie within shape {shape}.")
    if math.prod(shape) >= 2**63:
        raise ValueError(f"shape {shape} has too many elements to index.")
    merged: list[tuple[int, list[tuple[int, int]]]] = [(1, [(0, 1)])]  # (size, ranges), last dimension first
    for size, ranges in zip(reversed(shape), reversed(box)):
        inner, inner_ranges = merged[-1]
        kept = [(start, stop) for start, stop in ranges if start < stop]
        if inner_ranges == [(0, inner)]:
            merged[-1] = (size * inner, [(start * inner, stop * inner) for start, stop in kept])
        elif kept != [(0, size)] or size != 1:
            merged.append((size, kept))
    if len(merged) > 64:
        raise ValueError("random tensors may have at most 64 dimensions.")
    walk, stride = [len(merged)], 1
    for size, kept in merged:
        walk += [stride, sum(stop - start for start, stop in kept), len(kept)]
        walk += [end for ends in kept for end in ends]
        stride *= size
    local_shape = tuple(sum(stop - start for start, stop in ranges) for ranges in box)
    return local_shape, struct.pack(f"{len(walk)}q", *walk)


def _fill(out: torch.Tensor, walk: bytes, key: int, code: int, parameters: bytes) -> None:
    if out.is_cpu:
        _native()(out.data_ptr(), out.numel(), walk, key, code, parameters, torch.get_num_threads(), False)
        return
    try:
        kernel = load_cuda(cuda_source(code, out.itemsize, len(walk) // 8), "draw", out.device)
    except NoCompiler:  # ROCm, for one.
        staged = torch.empty_like(out, device="cpu")
        _fill(staged, walk, key, code, parameters)
        out.copy_(staged)
        return
    # The box goes by value, as an argument of the launch.
    arguments = parameters + struct.pack("Qq", key, out.numel()) + walk
    kernel([-(-out.numel() // 1024)], [256], out, ctypes.create_string_buffer(arguments, len(arguments)))


@cache
def cuda_source(code: int, itemsize: int, walk_length: int) -> str:
    element = {1: "unsigned char", 2: "unsigned short", 4: "u32", 8: "u64"}[itemsize]
    return f"""{resources.files("onemesh.native").joinpath("philox.h").read_text()}
struct Arguments {{ Parameters parameters; u64 key; long long count, box[{walk_length}]; }};
extern "C" __global__ void draw({element} *out, const __grid_constant__ Arguments a) {{
    philox_fill<{code}>(out, a.count, a.box, a.key, a.parameters);
}}
"""


@cache
def _native() -> Callable[..., None]:
    fill = ctypes.CDLL(import_module("onemesh.native._lib").__file__).onemesh_philox_fill
    pointer, number = ctypes.c_void_p, ctypes.c_int
    fill.argtypes = [pointer, ctypes.c_int64, pointer, ctypes.c_uint64, number, pointer, number, number]
    fill.restype = None
    return fill
