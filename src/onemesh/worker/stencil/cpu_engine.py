"""Plans passes for the generated C: tiles, threads, rings, and what must be saved to work in place."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.protocol.stencil import Scheme
from onemesh.worker.stencil import c_source
from onemesh.worker.stencil.patches import Patch, Sources, Task, as_zyx, blank, copier, within
from onemesh.worker.stencil.pipeline import Pipeline, Version

_CPU = torch.device("cpu")
_LINE_BYTES = 64
# The widest tile, by the number of dimensions. Short rows cost more than they gain in cache.
_ROW_BYTES = {1: 8192, 2: 4096, 3: 4096}
# What the rings of a 3-D tile may take. Tiles small enough for a 512 KiB L2 computed too much twice.
_RING_BYTES = 3 << 19
# A thread is worth waking for about this many cell updates.
_THREAD_WORK = 1 << 16


class CpuEngine:
    """Runs pipelines on parts of a piece that is `width` cells wide."""

    works_in_place = True

    def __init__(self, scheme: Scheme, scalars: torch.Tensor, width: int) -> None:
        self._scheme, self._scalars = scheme, scalars
        self._scratches: dict[int, torch.Tensor] = {}
        self._line = _LINE_BYTES // scheme.dtype.itemsize
        parts = _ceil(width * scheme.dtype.itemsize, _ROW_BYTES[scheme.ndim])
        self._width = _round_up(_ceil(width, parts), 2 * self._line if parts == 1 else self._line)
        self._tiled = 1 if scheme.ndim == 3 else scheme.ndim - 1
        # A long expression has enough to do between its loads, and no registers to spare.
        size = len(scheme.program.nodes)
        self._planes = 1 if scheme.ndim == 1 or size > 120 else 4 if scheme.ndim == 2 and size < 40 else 2

    def prepare(self, pipeline: Pipeline, sources: Sources, targets: Sequence[Patch], block: Block) -> Task:
        scheme, line, words = self._scheme, self._line, _Words()
        left, right = (_round_up(max(margin, 1), line) for margin in pipeline.halo[-1])
        # An odd number of cache lines spreads rows, and planes, over the cache's sets.
        row = (left + self._width + right) | line
        prefetches = min(len(scheme.reaches), 3) if scheme.ndim == 3 else 1
        sweep = _sweep(scheme, c_source.Shape(self._planes, row * (scheme.ndim == 3), max(prefetches, 1)))

        parts, threads = self._share_out(pipeline, block)
        rings, num_planes = self._rings(pipeline, words)
        tile, plane = self._width, row
        if scheme.ndim == 3:
            around, height = sum(pipeline.halo[1]), blocks.shape_of(parts[0])[1]
            fitting = _RING_BYTES // ((num_planes - 2 * len(rings)) * row * scheme.dtype.itemsize) - around
            tile = _ceil(height, _ceil(height, max(fitting, 3 * around, 8)))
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
        description = [
            *words.pairs(blocks.whole(scheme.shape), (0, 1))[1::2],
            *words.pairs(pipeline.halo, (0, 0)),
            *(len(rings), len(stages), words.array(list(rings.values())), words.array(stages)),
            words.array([number[version] for version in pipeline.results]),
            words.array([words.patch(target) for target in targets]),
            *(words.pointer(self._scalars), row, plane, left),
        ]
        spaces = words.array([words.pointer(scratch[left:]) for scratch in scratches])
        arguments = (words.array(description), words.array(jobs), len(jobs), spaces, threads)
        save = copier(saves)

        def run(words: _Words = words) -> None:  # The default keeps alive what the arguments point to.
            save()
            sweep(*arguments)

        return run

    def _job(
        self,
        pipeline: Pipeline,
        sources: Sources,
        targets: Sequence[Patch],
        part: Block,
        tile: int,
        saves: list[tuple[torch.Tensor, torch.Tensor]],
        words: "_Words",
    ) -> list[int]:
        """A `Job`. What it reads and another job overwrites is added to `saves`, to be copied first."""
        overwritten = {target.data.untyped_storage().data_ptr() for target in targets}
        patches: list[list[Patch]] = [[] for _ in self._scheme.boundaries]
        delays, carries = [0] * len(targets), [0] * len(targets)
        for field, margins in pipeline.halos.items():
            needed = self._scheme.around(field, part, margins)
            for patch in within(sources[field], needed):
                if patch.data.untyped_storage().data_ptr() not in overwritten:
                    patches[field].append(patch)
                    continue
                patches[field] += within([patch], part)
                for other in blocks.shell(patch.block, part):
                    patches[field].append(saved := self._blank(other))
                    saves.append((saved.data, patch.view(other)))
                if not delays[field] and blocks.shape_of(part)[self._tiled] > tile:
                    delays[field] = margins[self._tiled][0]
                    strip = blocks.with_range(part, self._tiled, 0, delays[field])
                    carries[field] = words.pointer(self._blank(strip).data)
            patches[field].sort(key=lambda patch: -patch.data.numel())
        tables = [words.array([words.patch(patch) for patch in of_field]) for of_field in patches]
        return [*words.pairs(part, (0, 1)), tile, *map(len, patches), *tables, *delays, *carries]

    def _share_out(self, pipeline: Pipeline, block: Block) -> tuple[list[Block], int]:
        """The threads' blocks, cut so that the least is computed twice."""
        sizes = blocks.shape_of(block)
        threads = max(1, min(torch.get_num_threads(), math.prod(sizes) * pipeline.steps // _THREAD_WORK))
        extra = [sum(margins) for margins in pipeline.halo]
        extra[-1] += 2 * self._line  # the cost of starting a row

        def work(counts: tuple[int, ...]) -> int:
            return math.prod(n * (_ceil(size, n) + more) for size, n, more in zip(sizes, counts, extra))

        choices = list(blocks.factorings(threads, len(sizes)))
        if len(sizes) == 3:
            choices = [(z, y, _round_up(_ceil(sizes[2], self._width), x)) for z, y, x in choices]
        parts = [part for part in blocks.cut(block, min(choices, key=work)) if blocks.volume(part)]
        return parts, min(threads, len(parts))

    def _rings(self, pipeline: Pipeline, words: "_Words") -> tuple[dict[Version, list[int]], int]:
        """A `Ring` for each version, inputs first, and how many planes they take."""
        scheme, rings, first = self._scheme, {}, 0
        ghosts = dict.fromkeys(pipeline.margins, ((0, 0),) * scheme.ndim)
        for stage in pipeline.stages:
            for field, version in stage.reads.items():
                ghosts[version] = blocks.widest(ghosts[version], scheme.reaches[field])
        for version in sorted(pipeline.margins, key=lambda version: version[::-1]):
            sides = words.pairs(scheme.sides[version.field], (0.0, 0.0))
            depth = pipeline.window(version) + self._planes - 1 if scheme.ndim > 1 else 1
            rings[version] = [
                *words.pairs(pipeline.margins[version], (0, 0)),
                *({"periodic": 0, "replicate": 2, "reflect": 3}.get(side, 1) for side in sides),
                *np.array([0.0 if isinstance(side, str) else side for side in sides]).view(np.int64).tolist(),
                -1 if version.step else version.field,
                not (version.step or version in pipeline.results or any(map(any, ghosts[version]))),
                *words.pairs(ghosts[version], (0, 0)),
                *(first, depth),
            ]
            first += depth + 2
        return rings, first

    def _scratch(self, threads: int, cells: int) -> list[torch.Tensor]:
        """Room for each thread's rings. Tasks run in turn, so they share it."""
        for thread in range(threads):
            if len(self._scratches.get(thread, ())) < cells:
                self._scratches[thread] = self._blank(((0, cells),)).data.zero_()
        return [self._scratches[thread] for thread in range(threads)]

    def _blank(self, block: Block) -> Patch:
        return blank(block, self._scheme.dtype, _CPU)


class _Words:
    """Builds the structures of sweep.c, all of whose members take 8 bytes, and holds what they point to."""

    def __init__(self) -> None:
        self._alive: list[Any] = []

    def array(self, words: Sequence[Any]) -> int:
        self._alive.append(array := np.array(words, dtype=np.int64))
        return array.ctypes.data

    def pointer(self, tensor: torch.Tensor) -> int:
        self._alive.append(tensor)
        return tensor.data_ptr()

    def pairs(self, pairs: Sequence[tuple[Any, Any]], missing: tuple[Any, Any]) -> list[Any]:
        return [entry for pair in as_zyx(pairs, missing) for entry in pair]

    def patch(self, patch: Patch) -> list[int]:
        strides = as_zyx(patch.data.stride(), 0)
        return [self.pointer(patch.data), *self.pairs(patch.block, (0, 1)), *strides[:2]]


@functools.lru_cache(maxsize=256)
def _sweep(scheme: Scheme, shape: c_source.Shape) -> Any:
    sweep = c_source.load_sweep(scheme, shape).sweep
    sweep.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
    sweep.restype = None
    return sweep


def _ceil(value: int, unit: int) -> int:
    return -(-value // unit)


def _round_up(value: int, unit: int) -> int:
    return _ceil(value, unit) * unit
