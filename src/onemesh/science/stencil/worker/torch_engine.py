"""Stencils by plain torch ops: where there is no compiler."""

import functools
from collections.abc import Mapping, Sequence

import torch

from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.science.expressions.program import Offset, evaluate
from onemesh.science.stencil.scheme import Boundary, Scheme, Side
from onemesh.science.stencil.worker.patches import Patch, Sources, Task, assembled, zeros
from onemesh.science.stencil.worker.pipeline import Pipeline, Version


class TorchEngine:
    works_in_place = False

    def __init__(self, scheme: Scheme, scalars: torch.Tensor) -> None:
        self._scheme, self._scalars = scheme, scalars

    def prepare(self, pipeline: Pipeline, sources: Sources, targets: Sequence[Patch], block: Block) -> Task:
        scheme, scalars = self._scheme, self._scalars
        # The views that a run makes end with it, so their buffers need not track them.
        sources = {field: [Patch(*patch[:2]) for patch in patches] for field, patches in sources.items()}
        targets = [Patch(*patch[:2]) for patch in targets]

        def run() -> None:
            versions = {}
            for field, margins in pipeline.halos.items():
                needed, blank = scheme.around(field, block, margins), functools.partial(zeros, scalars)
                versions[Version(field, 0)], fill = assembled(sources[field], needed, blank)
                fill()
            for stage in pipeline.stages:
                region = scheme.around(stage.writes[0].field, block, stage.margins)
                inputs = {field: versions[version] for field, version in stage.reads.items()}
                outputs = _step(scheme, inputs, scalars, region)
                versions |= {version: Patch(outputs[version.field], region) for version in stage.writes}
            for target, version in zip(targets, pipeline.results):
                target.view(block).copy_(versions[version].view(block))

        return run


def _step(
    scheme: Scheme, inputs: Mapping[int, Patch], scalars: torch.Tensor, region: Block
) -> list[torch.Tensor]:
    """The outputs of one step on `region`. The inputs reach as far around it as it reads, or to a wall."""
    padded = {}
    for field, reach in scheme.reaches.items():
        inside = inputs[field].part(scheme.around(field, region, reach))
        padded[field] = _padded(inside, blocks.grown(region, reach), scheme.sides[field])

    def load(field: int, offset: Offset) -> torch.Tensor:
        return padded[field].view(blocks.shifted(region, offset))

    outputs = evaluate(scheme.program, load, scalars.unbind(), scheme.dtype)
    return [output.to(scalars.device).expand(blocks.shape_of(region)) for output in outputs]


def _padded(patch: Patch, wanted: Block, boundary: Boundary) -> Patch:
    data = patch.data
    for axis, ((start, stop), (low, high), (below, above)) in enumerate(zip(patch.block, wanted, boundary)):
        before = [_ghosts(data, axis, start - low, below, False)] if low < start else []
        after = [_ghosts(data, axis, high - stop, above, True)] if high > stop else []
        if before or after:
            data = torch.cat([*before, data, *after], axis)
    return Patch(data, wanted)


def _ghosts(data: torch.Tensor, axis: int, count: int, side: Side, above: bool) -> torch.Tensor:
    shape = (*data.shape[:axis], count, *data.shape[axis + 1 :])
    if not isinstance(side, str):
        return data.new_full(shape, side)
    if side == "replicate":
        return data.narrow(axis, -1 if above else 0, 1).expand(shape)
    return data.narrow(axis, -1 - count if above else 1, count).flip(axis)
