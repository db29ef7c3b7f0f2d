"""Runs stencils on a CPU by sweep.c: plans its tiles, threads and rings, and what to save to work in place."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from onemesh.devices.kernel_cache import LINE_BYTES, cache_bytes
from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.layout.spans import ceil_div
from onemesh.science.stencil.scheme import Scheme
from onemesh.science.stencil.worker import c_source
from onemesh.science.stencil.worker.patches import Patch, Sources, Task, copier, flat_zyx, within
from onemesh.science.stencil.worker.pipeline import Pipeline, Version
from onemesh.science.stencil.worker.words import Word, Words, boundary_words
from onemesh.science.stencil.worker.workspace import Workspace

# The least and the most that a tile's row may take, by the number of dimensions. Memory is slow to start a row.
_ROW_BYTES = {1: (8192, 8192), 2: (4096, 32768), 3: (4096, 4096)}
# A thread is worth waking for about this many cell updates.
_THREAD_WORK = 1 << 16


class CpuEngine:
    """Runs pipelines on parts of a piece that is `width` cells wide."""

    works_in_place = True

    def __init__(self, scheme: Scheme, scalars: torch.Tensor, space: Workspace, width: int) -> None:
        self._scheme, self._scalars, self._space = scheme, scalars, space
        self._scratches: dict[int, Patch] = {}
        self._line = LINE_BYTES // scheme.dtype.itemsize
        self._width = self._tile_width(width, _ROW_BYTES[scheme.ndim][0])
        self._tiled = 1 if scheme.ndim == 3 else scheme.ndim - 1
        # A long expression has enough to do between its loads, and no registers to spare.
        size = len(scheme.program.nodes)
        self._planes = 1 if scheme.ndim == 1 or size > 120 else 4 if scheme.ndim == 2 and size < 40 else 2

    def prepare(self, pipeline: Pipeline, sources: Sources, targets: Sequence[Patch], block: Block) -> Task:
        scheme, line, words = self._scheme, self._line, Words()
        rings, num_planes = self._rings(pipeline)
        # What a plane may take: those of constants are seldom touched.
        room = _ring_bytes(scheme.ndim) // max(num_planes - 2 * len(rings), 1)
        tile, prefetches = self._width, max(1, min(len(scheme.reaches), 3))
        if scheme.ndim < 3:
            tile = self._tile_width(blocks.shape_of(block)[-1], int(np.clip(room, *_ROW_BYTES[scheme.ndim])))
            prefetches = self._planes if len(pipeline.stages) < self._planes else 1
        left, right = (_round_up(max(margin, 1), line) for margin in pipeline.halo[-1])
        # An odd number of cache lines spreads rows, and planes, over the cache's sets.
        plane = row = (left + tile + right) | line
        sweep = _sweep(scheme, c_source.Shape(self._planes, row * (scheme.ndim == 3), prefetches))

        parts, threads = self._share_out(pipeline, block)
        if scheme.ndim == 3:
            around, height = sum(pipeline.halo[1]), blocks.shape_of(parts[0])[1]
            fitting = room // (row * scheme.dtype.itemsize) - around
            tile = ceil_div(height, ceil_div(height, max(fitting, 3 * around, 8)))
            plane = row * (tile + around) | line
        # Reads for the lanes that are thrown away run a little past both ends.
        scratches = self._scratch(threads, left + num_planes * plane + right)

        saves: list[tuple[torch.Tensor, torch.Tensor]] = []
        jobs = [self._job(pipeline, sources, targets, part, tile, saves, words) for part in parts]
        number = {version: index for index, version in enumerate(rings)}
        fields, unused = range(len(scheme.boundaries)), [-1] * len(scheme.aliases)
        stages = [
            [number[stage.reads[field]] if field in stage.reads else -1 for field in fields]
            + [number[version] for version in stage.writes]
            + unused
            for stage in pipeline.stages
        ]
        description: list[Word] = [
            *flat_zyx(blocks.whole(scheme.shape), (0, 1))[1::2],
            *flat_zyx(pipeline.halo, (0, 0)),
            *(len(pipeline.halos), len(rings), len(stages)),
            words.array(list(rings.values())),
            words.array(stages),
            words.array([number[version] for version in pipeline.results]),
            words.array([words.patch(target) for target in targets]),
            *(self._scalars, row, plane, left),
        ]
        spaces = words.array([scratch.view(((left, left + 1),)) for scratch in scratches])
        arguments = (words.array(description), words.array(jobs), len(jobs), spaces, threads)
        save = copier(saves)

        def run() -> None:
            save()
            words.locate()
            sweep(*arguments)

        return run

    def _tile_width(self, width: int, most_bytes: int) -> int:
        parts = ceil_div(width * self._scheme.dtype.itemsize, most_bytes)
        return _round_up(ceil_div(width, parts), 2 * self._line if parts == 1 else self._line)

    def _job(
        self,
        pipeline: Pipeline,
        sources: Sources,
        targets: Sequence[Patch],
        part: Block,
        tile: int,
        saves: list[tuple[torch.Tensor, torch.Tensor]],
        words: Words,
    ) -> list[Word]:
        """A `Job` of sweep.c. What it reads and another job overwrites is added to `saves`, to be copied first."""
        overwritten = {target.data.untyped_storage().data_ptr() for target in targets}
        patches: list[list[Patch]] = [[] for _ in self._scheme.boundaries]
        delays = [0] * len(targets)
        carries: list[Word] = [0] * len(targets)
        for field, margins in pipeline.halos.items():
            needed = self._scheme.around(field, part, margins)
            for patch in within(sources[field], needed):
                if patch.data.untyped_storage().data_ptr() not in overwritten:
                    patches[field].append(patch)
                    continue
                patches[field] += within([patch], part)
                for other in blocks.shell(patch.block, part):
                    patches[field].append(saved := self._space.blank(other))
                    saves.append((saved.data, patch.view(other)))
                if not delays[field] and blocks.shape_of(part)[self._tiled] > tile:
                    delays[field] = margins[self._tiled][0]
                    strip = blocks.with_range(part, self._tiled, 0, delays[field])
                    carries[field] = self._space.blank(strip).data
            patches[field].sort(key=lambda patch: -patch.data.numel())
        tables = [words.array([words.patch(patch) for patch in of_field]) for of_field in patches]
        return [*flat_zyx(part, (0, 1)), tile, *map(len, patches), *tables, *delays, *carries]

    def _share_out(self, pipeline: Pipeline, block: Block) -> tuple[list[Block], int]:
        """The threads' blocks, cut so that the least is computed twice."""
        sizes = blocks.shape_of(block)
        threads = max(1, min(torch.get_num_threads(), math.prod(sizes) * pipeline.steps // _THREAD_WORK))
        extra = [sum(margins) for margins in pipeline.halo]
        extra[-1] += 2 * self._line  # the cost of starting a row

        def work(counts: tuple[int, ...]) -> int:
            return math.prod(n * (ceil_div(size, n) + more) for size, n, more in zip(sizes, counts, extra))

        choices = list(blocks.factorings(threads, len(sizes)))
        if len(sizes) == 3:
            choices = [(z, y, _round_up(ceil_div(sizes[2], self._width), x)) for z, y, x in choices]
        parts = [part for part in blocks.cut(block, min(choices, key=work)) if blocks.volume(part)]
        return parts, min(threads, len(parts))

    def _rings(self, pipeline: Pipeline) -> tuple[dict[Version, list[int]], int]:
        """A `Ring` of sweep.c for each version, inputs first, and how many planes they take."""
        scheme, rings, first = self._scheme, {}, 0
        ghosts = dict.fromkeys(pipeline.margins, ((0, 0),) * scheme.ndim)
        for stage in pipeline.stages:
            for field, version in stage.reads.items():
                ghosts[version] = blocks.widest(ghosts[version], scheme.reaches[field])
        for version in sorted(pipeline.margins, key=lambda version: version[::-1]):
            depth = pipeline.window(version) + self._planes - 1 if scheme.ndim > 1 else 1
            rings[version] = [
                *flat_zyx(pipeline.margins[version], (0, 0)),
                *boundary_words(scheme.sides[version.field]),
                -1 if version.step else version.field,
                not (version.step or version in pipeline.results or any(map(any, ghosts[version]))),
                *flat_zyx(ghosts[version], (0, 0)),
                *(first, depth),
            ]
            first += depth + 2
        return rings, first

    def _scratch(self, threads: int, cells: int) -> list[Patch]:
        """Room for each thread's rings. Tasks run in turn, so they share it."""
        for thread in range(threads):
            if thread not in self._scratches or self._scratches[thread].data.numel() < cells:
                # Zeros, because the lanes that are thrown away would be slow on denormal numbers.
                self._scratches[thread] = self._space.blank(((0, cells),), zeroed=True)
        return [self._scratches[thread] for thread in range(threads)]


@functools.lru_cache(maxsize=256)
def _sweep(scheme: Scheme, shape: c_source.Shape) -> Callable[..., None]:
    sweep = c_source.load_sweep(scheme, shape).sweep
    sweep.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
    sweep.restype = None
    return sweep


def _ring_bytes(ndim: int) -> int:
    """What the rings of a tile may take. 3-D tiles that fit a small L2 would compute too much twice."""
    own = cache_bytes(2)
    if own >= 1 << 20:
        return own * (0, 2, 3)[ndim - 1] // 4
    return (0, own, max(own, min(3 * own, cache_bytes(3))))[ndim - 1]


def _round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit
