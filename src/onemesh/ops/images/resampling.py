"""Interpolation and adaptive average pooling, which weigh the cells of one dimension after another.

Along a split dimension the weights are a banded matrix, which is read off torch's own kernel. Along the others
torch's kernel does the work. Our one kernel, which workers run, comes first, and rules after.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onemesh import devices
from onemesh.layout.windows import Window
from onemesh.ops.registry import define, rule
from onemesh.ops.results import blank, image_format
from onemesh.ops.windows import ranges_of, windowed
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, Place
from onemesh.sharding.op_table import aten, base_name


def resample_along(
    x: torch.Tensor, dim: int, size: int, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray | None
) -> torch.Tensor:
    """A sparse matrix applied along one dimension. With no `weights`, each row takes one column."""
    constant = devices.get(x.device).constant
    picked = x.index_select(dim, constant(columns))
    if weights is None:
        return picked
    picked *= constant(weights, x.dtype).view(-1, *[1] * (x.ndim - 1 - dim))
    result = x.new_zeros((*x.shape[:dim], size, *x.shape[dim + 1 :]))
    return result.index_add_(dim, constant(rows), picked)


# How many dimensions each op resamples.
_OPS = {
    **{f"{kind}{n}d": n for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)},
    **dict.fromkeys(["upsample_bilinear2d", "upsample_bicubic2d", "_adaptive_avg_pool2d"], 2),
    **{f"_upsample_{kind}2d_aa": 2 for kind in ("bilinear", "bicubic", "lanczos")},
    "upsample_linear1d": 1,
    "upsample_trilinear3d": 3,
    "_adaptive_avg_pool3d": 3,
}
_OPS = {name: count for name, count in _OPS.items() if hasattr(torch.ops.aten, name)}


class _Taps(NamedTuple):
    """The entries of a sparse matrix, by row."""

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


@functools.lru_cache(maxsize=64)
def _taps(name: str, size: int, source: int, scale: float | None, dtype: torch.dtype, *flags: bool) -> _Taps:
    if "adaptive" in name:
        low, high = np.array([*map(Window.adaptive(size, source).bounds, range(size))]).T
        rows = np.repeat(np.arange(size), high - low)
        return _Taps(rows, np.concatenate([*map(np.arange, low, high)]), 1 / (high - low)[rows])

    def apply(lines: torch.Tensor) -> torch.Tensor:
        ones = [1] * (_OPS[name] - 1)
        lines = lines.view(1, -1, *ones, source)
        op = getattr(aten, name).default
        return op(lines, [*ones, size], *flags, *[None] * len(ones), scale).view(-1, size)

    # A comb whose teeth are further apart than a row is wide shows one weight of each row.
    stretch = max(source / size, 1 / scale if scale else 1, 1) if name.endswith("_aa") else 1
    period = 2 * min(math.ceil(6 * stretch) + 2, source) + 1
    cells = torch.arange(source, device="cpu")
    weights = apply((cells % period == torch.arange(period, device="cpu")[:, None]).to(dtype)).T.numpy()
    centres = apply(cells.double())[0].numpy()
    rows, teeth = weights.nonzero()
    columns = teeth + period * np.rint((centres[rows] - teeth) / period).astype(int)
    return _Taps(rows, columns, weights[rows, teeth])


def _along_rule(call: Call, x: Operand, dim: int, backward: bool, name: str, *options: Any) -> Local:
    size, source, *_ = options
    rows, columns, weights = _taps(name, *options)
    if backward:
        rows, columns, size, source = columns, rows, source, size
    low, high = np.full(size, source), np.zeros(size, int)
    np.minimum.at(low, rows, columns)
    np.maximum.at(high, rows, columns + 1)
    low, high = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
    window = Window(size, source, lambda index: (int(low[index]), int(high[index])))
    call.result = blank((*x.shape[:dim], size, *x.shape[dim + 1 :]), x.dtype)
    picks = "nearest" in name and not backward

    def kernel(place: Place) -> Kernel:
        [(start, stop)] = ranges_of(place, [dim])
        own = (rows >= start) & (rows < stop)
        taps = rows[own] - start, columns[own] - window.reach(start, stop)[0], None if picks else weights[own]
        return Kernel(resample_along, x, dim, stop - start, *taps)

    return windowed(call, Factors({x: range(x.ndim)}, [range(x.ndim)], kernel=kernel), {x: {dim: window}})


_along = define(resample_along, _along_rule)


def _arguments(
    name: str, backward: bool, pooled: Sequence[int], image: Sequence[int], rest: Sequence[object]
) -> list[object]:
    """What follows the op's first tensor."""
    sizes = list(pooled[-_OPS[name] :])
    return [sizes, list(image), *rest] if backward else [sizes, *rest]


@rule([getattr(aten, name + suffix).default for name in _OPS for suffix in ("", "_backward")])
def _resample(call: Call, x: Operand, *args: object) -> Factors | Local | Composite | None:
    name = base_name(call.op.func).removesuffix("_backward")
    backward, adaptive = "backward" in call.op.name, "adaptive" in name
    if "upsample" in name:
        call.result = blank(call.result.shape, x.dtype, image_format(x))
    result = tuple(call.result.shape)
    pooled, image = (x.shape, result) if backward else (result, x.shape)
    space = range(x.ndim - _OPS[name], x.ndim)
    rest = [] if adaptive else list(args[1 + backward :])
    flags = rest[: -len(space)]
    scales = dict(zip(space, rest[len(flags) :] or [None] * len(space)))
    changed = [dim for dim in space if pooled[dim] != image[dim] or scales[dim] not in (None, 1)]
    # torch's antialiasing kernel goes wrong on an image that is one cell wide, as a piece may be.
    across = [dim for dim in changed if x.is_split(*(space if name.endswith("_aa") else [dim]))]
    if not across:
        labels = [None if dim in changed else dim for dim in range(x.ndim)]

        def kernel(place: Place) -> Kernel:
            made = place.shapes[0] or ()
            if adaptive and backward:
                return call.kernel()
            taken = [x.shape[dim] if dim in changed else size for dim, size in enumerate(made)]
            arguments = _arguments(name, backward, taken if backward else made, made, rest)
            return Kernel(call.op.func, x, *arguments)

        return Factors(dict.fromkeys(call.operands, labels), [labels], kernel=kernel)
    if not (x.dtype.is_floating_point or "nearest" in name) or 0 in result:
        return None
    wide = torch.promote_types(x.dtype, torch.float32)
    between = [pooled[dim] if dim in across else size for dim, size in enumerate(image)]
    others = [] if adaptive else [*flags, *(None if dim in across else scales[dim] for dim in space)]

    def along_unsplit(x: torch.Tensor) -> torch.Tensor:
        if across == changed:
            return x
        if adaptive and backward:
            return call.op.func(x, x.new_empty(between))
        return call.op.func(x, *_arguments(name, backward, pooled, between, others))

    def resample(x: torch.Tensor, *args: object) -> torch.Tensor:
        x = x if "nearest" in name else x.to(wide)
        x = along_unsplit(x) if backward else x
        for dim in across:
            x = _along(x, dim, backward, name, pooled[dim], image[dim], scales[dim], wide, *flags)
        return x if backward else along_unsplit(x)

    return Composite(resample)
