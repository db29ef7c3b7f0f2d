"""One step on a CPU, in a few native calls. It is planned once, and only given its fields' addresses after that."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.transports.cpu import CPU
from onemesh.devices.kernel_cache import LINE_BYTES, cache_bytes
from onemesh.layout import blocks
from onemesh.layout.spans import ceil_div
from onemesh.science.stencil.scheme import Scheme, StencilCall
from onemesh.science.stencil.worker import c_source
from onemesh.science.stencil.worker.halo_exchange import Exchange
from onemesh.science.stencil.worker.patches import Patch, flat_zyx, repeats
from onemesh.science.stencil.worker.pipeline import pipeline_of, without_halos
from onemesh.science.stencil.worker.words import Word, Words, boundary_words
from onemesh.science.stencil.worker.workspace import Workspace, allocated

# On one host, a smaller piece takes less time to wait for its halos than to compute its rim apart.
OVERLAP_FROM = 1 << 20
_THREAD_WORK = 1 << 15  # cells, for which a thread is worth waking
_MOST_ROW_BYTES = 8192
_LEAST_ROWS, _MOST_ROWS = 8, 64

T = TypeVar("T")


class SingleStep:
    """A result takes the memory of a `spare` field that it only hands on, or that no other cell reads."""

    def __init__(self, call: StencilCall, comm: Communicator | None, spare: Sequence[int]) -> None:
        scheme, tiling, rank = call.scheme, call.tiling, comm.rank if comm else 0
        piece, count = tiling.pieces[rank], len(scheme.boundaries)
        self._shape, self._dtype = blocks.shape_of(piece), scheme.dtype
        free = [field for field in spare if field < count]
        self._aliases = []
        for output, field in scheme.aliases.items():
            self._aliases.append((output, field, field in free))
            free = [other for other in free if other != field]
        free = [field for field in free if not any(map(any, scheme.reaches.get(field, ())))]
        self._targets = [free.pop() if free else None for _ in scheme.computed]
        self._phases: list[Callable[[], None]] = []
        if not scheme.computed:
            return

        pipeline, space = pipeline_of(scheme, 1), Workspace(scheme.dtype, CPU)
        scalars = torch.zeros(scheme.program.num_scalars, dtype=scheme.dtype, device=CPU)
        number = ctypes.c_float if scheme.dtype == torch.float32 else ctypes.c_double
        self._scalars = (number * len(scalars)).from_address(scalars.data_ptr())
        # These stand for the fields and the results. Their memory is never touched.
        grids = [Patch(scalars.new_empty(self._shape), piece) for _ in range(count + len(self._targets))]
        self._addresses = (ctypes.c_int64 * len(grids))()
        self._exchange = exchange = Exchange(pipeline, tiling, rank, range(count), space)

        words, fields = Words(), []

        def described(patch: Patch) -> list[Word]:
            return words.patch(Patch(patch.data[(None,) * (3 - scheme.ndim)], _in_3d(patch.block, (0, 1))))

        for field, grid in enumerate(grids[:count]):
            patches = [grid]
            if field in scheme.reaches:
                images = repeats(grid, scheme.around(field, piece, scheme.reaches[field]), scheme.shape)
                patches += [*(image for image in images if image.block != piece), *exchange.halos[field]]
            table = words.array(list(map(described, patches)))
            fields.append([*boundary_words(_in_3d(scheme.sides[field], (0.0, 0.0))), len(patches), table])
        packing = [(patch, grids[field]) for field, patches in exchange.outgoing.items() for patch in patches]
        copies = words.array([[*described(target), *described(source)] for target, source in packing])
        tables = words.array(fields), words.array(list(map(described, grids[count:])))
        moving = words.relative_to([grid.data for grid in grids])

        rows, line = c_source.rows_read(scheme), LINE_BYTES // scheme.dtype.itemsize
        width, height = _tile(scheme, self._shape)
        margin = ceil_div(max(map(max, rows.values()), default=0), line) * line
        room, threads = (2 * margin + width * height) | line, _threads(self._shape)
        scratch = scalars.new_zeros(threads * (len(rows) + len(self._targets)) * room + 2 * margin + 1)
        sizes = (*_in_3d(scheme.shape, 1), width, height, room, threads)

        def phase(num_copies: int, parts: Sequence[blocks.Block]) -> Callable[[], None]:
            parts = [part for part in parts if blocks.volume(part)]
            lists = (
                words.array(moving),
                copies,
                words.array([flat_zyx(_in_3d(part, (0, 1)), (0, 1)) for part in parts]),
            )
            counts = ctypes.addressof(self._addresses), len(moving), num_copies, len(parts)
            address = words.array([*counts, *lists, *tables, scalars, scratch[margin:], *sizes])
            return functools.partial(c_source.load_step(scheme).run_phase, ctypes.c_void_p(address))

        is_far = comm is not None and not comm.is_on_one_host
        self._overlaps = (is_far or math.prod(self._shape) >= OVERLAP_FROM) and exchange.has_messages
        interior = without_halos(pipeline, piece, piece)
        parts = [[interior], blocks.shell(piece, interior)] if self._overlaps else [[piece]]
        self._phases = [phase(len(packing), []), *(phase(0, own) for own in parts)]
        self._words = words  # It keeps alive what the job points to.
        words.locate()
        self._comm: Communicator | None = None
        self._swap: Callable[[], object] | None = None

    def __call__(
        self, comm: Communicator | None, fields: Sequence[torch.Tensor], scalars: Sequence[Any]
    ) -> list[torch.Tensor]:
        dtype = self._dtype
        fields = [
            x if x.dtype is dtype and x.is_contiguous() and x.is_cpu and not x.is_neg() else _dense(x, dtype)
            for x in fields
        ]
        results = [allocated(self._shape, dtype) if at is None else fields[at] for at in self._targets]
        if phases := self._phases:
            self._addresses[:] = [x.data_ptr() for x in (*fields, *results)]
            self._scalars[:] = scalars
            if self._overlaps:
                phases[0]()
                work = self._exchange.start(comm)
                phases[1]()
                work.wait()  # type: ignore[union-attr]
            elif self._exchange.has_messages:
                phases[0]()
                if comm is not self._comm:
                    self._comm, self._swap = comm, self._exchange.repeated(comm)  # type: ignore[arg-type]
                self._swap()  # type: ignore[misc]
            phases[-1]()
        for output, field, is_free in self._aliases:
            results.insert(output, fields[field] if is_free else fields[field].clone())
        return results


def _in_3d(entries: Sequence[T], missing: T) -> tuple[T, ...]:
    return (missing, missing, *entries)[-3:]


def _tile(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, int]:
    """The width and the height at which the planes that are still to be read stay in a core's own cache."""
    (_, height, width), size = _in_3d(shape, 1), scheme.dtype.itemsize
    line, columns = LINE_BYTES // size, ceil_div(width * size, _MOST_ROW_BYTES)
    width = ceil_div(ceil_div(width, columns), line) * line
    planes = sum(1 + sum(reach[0]) * (scheme.ndim == 3) for reach in scheme.reaches.values())
    rows = cache_bytes(2) // 2 // (size * width * (planes + len(scheme.computed)))
    return width, ceil_div(height, ceil_div(height, min(max(rows, _LEAST_ROWS), _MOST_ROWS)))


def _threads(shape: tuple[int, ...]) -> int:
    return max(1, min(torch.get_num_threads(), math.prod(shape) // _THREAD_WORK))


def _dense(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not x.is_cpu:
        raise ValueError(f"The fields must be on one device, not on cpu and {x.device}.")
    return x.to(dtype).resolve_neg().contiguous()
