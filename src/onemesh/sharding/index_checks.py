"""Keeps bad indices from kernels that cannot raise. On a GPU one would assert, and end the process's use of the card.

The index is clamped, so that the kernel runs, and a check is begun that fails its results if that changed anything.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onemesh import devices
from onemesh.runtime.protocol.functions import resolve

Arguments = list[object]


def within(values: Tensor, low: float, high: float, error: Callable[[Any], Exception]) -> Tensor:
    """`values`, clamped. Unless all lie between `low` and `high`, both included, the op fails with `error(value)`."""
    if not values.numel():
        return values
    if high < low:
        raise error(values.flatten()[0].item())

    def judge(extremes: list[float]) -> None:
        for value in extremes:
            if not low <= value <= high:
                raise error(value)

    devices.get(values.device).check(torch.stack(values.aminmax()), judge)
    return values.clamp(low, high)


def index_within(index: Tensor, dim: int, size: int, wraps: bool = False) -> Tensor:
    message = f"is out of bounds for dimension {dim} with size {size}"
    return within(index, -size * wraps, size - 1, lambda bad: IndexError(f"index {bad} {message}"))


def rows_within(indices: Tensor, rows: int) -> Tensor:
    return within(
        indices, 0, rows - 1, lambda bad: IndexError(f"index out of range in self: {bad} of {rows} rows")
    )


def targets_within(target: Tensor, classes: int, ignored: int | None = None, least: int = 0) -> Tensor:
    target = target.long()
    skipped = None if ignored is None else target == ignored
    counted = target if skipped is None else target.masked_fill(skipped, 0)
    safe = within(counted, least, classes - 1, lambda bad: IndexError(f"Target {bad} is out of bounds."))
    return safe if skipped is None else torch.where(skipped, target, safe)


def _size(x: Tensor, dim: int) -> int:
    return x.shape[dim] if x.ndim else 1


def _classes(scores: Tensor) -> int:
    return _size(scores, min(1, scores.ndim - 1))


def _along(wraps: bool) -> Callable[..., Arguments]:
    return lambda x, dim, index, *rest: [x, dim, index_within(index, dim, _size(x, dim), wraps), *rest]


def _listed(x: Tensor, indices: Sequence[Tensor | None], *rest: object) -> Arguments:
    safe, dim = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        safe.append(index if index is None or is_mask else index_within(index, dim, _size(x, dim), True))
        dim += index.ndim if index is not None and is_mask else 1
    return [x, safe, *rest]


def _flat(x: Tensor, index: Tensor, *rest: object) -> Arguments:
    return [x, index_within(index, 0, x.numel(), True), *rest]


def _embedding(weight: Tensor, indices: Tensor, *rest: object) -> Arguments:
    return [weight, rows_within(indices, len(weight)), *rest]


def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, *rest: object) -> Arguments:
    offsets = within(offsets, 0, len(indices), lambda bad: IndexError(f"offset {bad} is outside the input"))
    return _embedding(weight, indices, offsets, *rest)


def _likelihood(scores: Tensor, target: Tensor, weight: object, reduction: int, ignored: int) -> Arguments:
    return [scores, targets_within(target, _classes(scores), ignored), weight, reduction, ignored]


def _margin(least: int) -> Callable[..., Arguments]:
    return lambda scores, target, *rest: [
        scores,
        targets_within(target, _classes(scores), None, least),
        *rest,
    ]


def _probabilities(x: Tensor, target: Tensor, *rest: object) -> Arguments:
    def safe(values: Tensor, name: str) -> Tensor:
        error = RuntimeError(f"all elements of {name} should be between 0 and 1")
        return within(values, 0, 1, lambda _: error).nan_to_num()

    return [safe(x, "input"), safe(target, "target"), *rest]


def _unpooled(x: Tensor, indices: Tensor, size: Sequence[int], *rest: object) -> Arguments:
    return [x, index_within(indices, 0, math.prod(size)), size, *rest]


# These follow an op that has checked the same indices, and whose failure they inherit. So they can be fused.


def _embedding_backward(gradient: Tensor, indices: Tensor, rows: int, *rest: object) -> Arguments:
    return [gradient, indices.clamp(0, rows - 1), rows, *rest]


def _likelihood_backward(gradient: Tensor, scores: Tensor, target: Tensor, *rest: int) -> Arguments:
    ignored = rest[2]
    return [
        gradient,
        scores,
        torch.where(target == ignored, target, target.clamp(0, _classes(scores) - 1)),
        *rest,
    ]


# By an op's name, which also stands for its form in place: a function that gives safe arguments.
_GUARDS: dict[str, Callable[..., Arguments]] = {
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along(False)),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along(False)),
    "index_fill": _along(True),
    **dict.fromkeys(("index", "_unsafe_index", "index_put"), _listed),
    **dict.fromkeys(("take", "put"), _flat),
    **dict.fromkeys(("embedding", "embedding_renorm"), _embedding),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _bags),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _likelihood),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooled),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), _likelihood_backward),
    "embedding_dense_backward": _embedding_backward,
    "multi_margin_loss": _margin(0),
    "multi_margin_loss_backward": lambda gradient, *rest: [gradient, *_margin(0)(*rest)],
    "multilabel_margin_loss_forward": _margin(-1),
    "binary_cross_entropy": _probabilities,
}


def guard_of(function: object) -> Callable[..., Arguments] | None:
    is_aten = isinstance(function, str) and function.startswith("aten.")
    return _GUARDS.get(str(function).split(".")[1].removesuffix("_")) if is_aten else None


def guarded(function: str, /, *args: object, **kwargs: object) -> Any:
    guard = guard_of(function)
    assert guard is not None
    return resolve(function)(*guard(*args), **kwargs)
