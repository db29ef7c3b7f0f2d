"""`grid_sample`. At a few points of an input that is split in space, it reads by index, and so gathers nothing."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh.ops.registry import einsum_rule, rule
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import aten

_LINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """A cell near each point, along one axis. `slope` is the weight's derivative by the point's coordinate."""

    cell: Tensor
    inside: Tensor
    weight: Tensor
    slope: Tensor


def _taps(coordinate: Tensor, size: int, mode: int, padding: int, corners: bool) -> list[_Tap]:
    scale = (size - corners) / 2
    place, slope = (coordinate + 1) * scale - (not corners) / 2, torch.full_like(coordinate, scale)
    if padding == _REFLECTION and (span := size - corners):
        low = -(not corners) / 2
        distance = (place - low).abs()
        odd, rest = (distance / span).floor() % 2 == 1, distance.fmod(span)
        slope = torch.where(odd ^ (place < low), -slope, slope)
        place = torch.where(odd, span - rest, rest) + low
    if padding != _ZEROS:
        slope, place = slope * ((place > 0) & (place < size - 1)), place.clamp(0, size - 1)
    below = place.floor()
    near = [(below, below + 1 - place, -slope), (below + 1, place - below, slope)]
    if mode == _NEAREST:
        near = [(place.round(), torch.ones_like(place), torch.zeros_like(place))]
    insides = [(cell >= 0) & (cell < size) for cell, *_ in near]
    return [_Tap(cell.where(inside, 0).long(), inside, *rest) for (cell, *rest), inside in zip(near, insides)]


def _corners(x: Tensor, grid: Tensor, *options: int) -> Iterator[_Tap]:
    """For each axis of `x` in space, a tap with the points' shape and, before that, a dimension for the corners."""
    axes = [_taps(grid[..., -1 - axis], size, *options) for axis, size in enumerate(x.shape[2:])]  # type: ignore[arg-type]
    for taps in zip(*itertools.product(*axes)):
        yield _Tap(*map(torch.stack, zip(*taps)))


def _index(x: Tensor, taps: Sequence[_Tap]) -> tuple[Tensor, ...]:
    """For `x` with its channels last."""
    batch = torch.ones_like(taps[0].cell).cumsum(1) - 1
    return batch, *(tap.cell for tap in taps)


def _read(x: Tensor, taps: Sequence[_Tap]) -> Tensor:
    inside = math.prod(tap.inside for tap in taps[1:]) * taps[0].inside
    return x.movedim(1, -1)[_index(x, taps)].where(inside.bool()[..., None], 0)


def _sampled(x: Tensor, grid: Tensor, *options: int) -> Tensor:
    taps = list(_corners(x, grid, *options))
    weights = torch.stack([tap.weight for tap in taps]).prod(0)
    return (_read(x, taps) * weights[..., None]).sum(0).movedim(-1, 1)


def _gradients(
    gradient: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    taps, gradient = list(_corners(x, grid, mode, padding, corners)), gradient.movedim(1, -1)
    of_x = torch.zeros_like(x, memory_format=torch.contiguous_format) if wanted[0] else None
    if of_x is not None:
        weights = torch.stack([tap.weight.where(tap.inside, 0) for tap in taps]).prod(0)
        of_x.movedim(1, -1).index_put_(_index(x, taps), gradient * weights[..., None], accumulate=True)
    values = (_read(x, taps) * gradient).sum(-1)
    slopes = [math.prod(tap.slope if tap is own else tap.weight for tap in taps) for own in taps[::-1]]
    return of_x, torch.stack([(values * slope).sum(0) for slope in slopes], -1)


def _by_index(x: Operand, grid: Operand, mode: int) -> bool:
    space = range(2, x.ndim)
    few = 0 < math.prod(grid.shape[1:-1]) * 2 ** len(space) <= math.prod(x.shape[2:])
    exact = x.dtype == grid.dtype and x.dtype in (torch.float32, torch.float64)
    return few and exact and mode in (_LINEAR, _NEAREST) and x.is_split(*space)


_WHOLE = {4: einsum_rule("nchw,nijk->ncij", "hwk"), 5: einsum_rule("ncdhw,nijkl->ncijk", "dhwl")}
_WHOLE_BACKWARD = {
    4: einsum_rule("ncij,nchw,nijk->nchw,nijk", "hwk"),
    5: einsum_rule("ncijk,ncdhw,nijkl->ncdhw,nijkl", "dhwl"),
}


@rule([aten.grid_sampler_2d.default, aten.grid_sampler_3d.default])
def _sample(call: Call, x: Operand, grid: Operand, mode: int, *options: int) -> Factors | Composite:
    return Composite(_sampled) if _by_index(x, grid, mode) else _WHOLE[call.result.ndim](call)


@rule([aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default])
def _sample_backward(
    call: Call, gradient: Operand, x: Operand, grid: Operand, mode: int, *options: object
) -> Factors | Composite:
    return Composite(_gradients) if _by_index(x, grid, mode) else _WHOLE_BACKWARD[x.ndim](call)
