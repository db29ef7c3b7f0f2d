"""Runs stencils on a GPU: one streaming kernel for a block's core, and single steps for its edges."""

import ctypes
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from onemesh.devices import nvrtc
from onemesh.devices.side_stream import SideStream
from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.science.stencil.scheme import Scheme
from onemesh.science.stencil.worker import patches
from onemesh.science.stencil.worker.cuda_source import Tile, choose_tile, step_source, stream_source
from onemesh.science.stencil.worker.patches import Patch, Sources, Task, as_zyx, flat_zyx, in_turn
from onemesh.science.stencil.worker.pipeline import Pipeline, Version
from onemesh.science.stencil.worker.workspace import Workspace

_THREADS = 256
_step_source = functools.lru_cache(maxsize=64)(step_source)
_stream_source = functools.lru_cache(maxsize=64)(stream_source)
_choose_tile = functools.lru_cache(maxsize=64)(choose_tile)


class CudaEngine:
    works_in_place = False

    def __init__(self, scheme: Scheme, scalars: torch.Tensor, space: Workspace) -> None:
        self._scheme, self._scalars, self._space, self._device = scheme, scalars, space, scalars.device

    def prepare(self, pipeline: Pipeline, sources: Sources, targets: Sequence[Patch], block: Block) -> Task:
        largest = {field: max(sources[field], key=lambda p: p.data.numel()) for field in pipeline.halos}
        core = block
        for field, margins in pipeline.halos.items():
            core = blocks.overlap(core, blocks.shrunk(largest[field].block, margins))
        # Steps between the first and the last must not cross a wall either.
        core = blocks.overlap(core, blocks.shrunk(blocks.whole(self._scheme.shape), pipeline.halo))
        tile = _choose_tile(pipeline)
        if tile is None or not blocks.volume(core):
            return self._steps(pipeline, sources, targets, block)
        stream = self._stream(pipeline, tile, largest, targets, core)
        edges = in_turn([self._steps(pipeline, sources, targets, edge) for edge in blocks.shell(block, core)])
        side = SideStream(self._device, "edges")

        def run() -> None:
            side.fork()
            stream()
            with side.current():
                edges()
            side.join()

        return run

    def _stream(
        self, pipeline: Pipeline, tile: Tile, sources: dict[int, Patch], targets: Sequence[Patch], core: Block
    ) -> Task:
        (depth, height, _), (start, stop) = as_zyx(blocks.shape_of(core), 1), core[-1]
        rows, columns = tile.useful(pipeline)
        first = start - (start - targets[0].block[-1][0]) % tile.width  # so that runs of cells are aligned
        # Each stretch of z first fills its pipeline, so long ones waste less, while short ones fill the GPU.
        stretches = max(1, depth // max(32, 16 * sum(as_zyx(pipeline.halo, (0, 0))[0])))
        tiles = (-(-height // rows), -(-(stop - first) // columns))
        count = stretches * tiles[0] * tiles[1]
        kernel = nvrtc.load_cuda(_stream_source(pipeline, tile), "stream", self._device)
        launch = (count if len(core) == 3 else -(-count // tile.warps), 32 * tile.warps)
        tiling = (first, *tiles, -(-depth // stretches))
        return self._launch(kernel, launch, core, sources, dict(enumerate(targets)), tiling)

    def _steps(self, pipeline: Pipeline, sources: Sources, targets: Sequence[Patch], block: Block) -> Task:
        scheme, versions, tasks = self._scheme, {}, []
        kernel = nvrtc.load_cuda(_step_source(scheme), "step", self._device)
        for field, margins in pipeline.halos.items():
            needed = scheme.around(field, block, margins)
            versions[Version(field, 0)], fill = patches.assembled(sources[field], needed, self._space.blank)
            tasks.append(fill)
        results = dict(zip(pipeline.results, targets))
        for stage in pipeline.stages:
            region = scheme.around(stage.writes[0].field, block, stage.margins)
            for version in stage.writes:
                direct = region == block and version in results
                versions[version] = results[version] if direct else self._space.blank(region)
            reads = {field: versions[version] for field, version in stage.reads.items()}
            writes = {version.field: versions[version] for version in stage.writes}
            launch = (-(-blocks.volume(region) // _THREADS), _THREADS)
            tasks.append(self._launch(kernel, launch, region, reads, writes))
        copies = [
            (target.view(block), versions[version].view(block))
            for target, version in zip(targets, pipeline.results)
            if versions[version] is not target
        ]
        return in_turn([*tasks, patches.copier(copies)])

    def _launch(
        self,
        kernel: nvrtc.CudaKernel,
        sizes: tuple[int, int],
        block: Block,
        sources: Mapping[int, Patch],
        targets: Mapping[int, Patch],
        tiling: Sequence[int] = (0, 0, 0, 0),
    ) -> Task:
        """Fills the kernels' `Arguments`. `sizes` are the numbers of blocks, and of threads in each."""
        scheme, pointers = self._scheme, {}
        words = [*flat_zyx(block, (0, 1)), *as_zyx(scheme.shape, 1), *tiling]
        for by_field, count in ((sources, len(scheme.boundaries)), (targets, scheme.num_outputs)):
            for patch in map(by_field.get, range(count)):
                if patch is None:
                    words += [0] * 9
                else:
                    pointers[len(words)] = patch.data
                    words += [0, *flat_zyx(patch.block, (0, 1)), *as_zyx(patch.data.stride(), 0)[:2]]
        sides = [side for boundary in scheme.sides for side in flat_zyx(boundary, (0.0, 0.0))]
        constants = np.array([0.0 if isinstance(side, str) else side for side in sides])
        words += constants.view(np.int64).tolist()
        arguments = (ctypes.c_int64 * len(words))(*words)
        launch = kernel.bind(sizes[:1], sizes[1:], arguments, self._scalars)

        def run() -> None:
            for at, tensor in pointers.items():
                arguments[at] = tensor.data_ptr()
            launch()

        return run
