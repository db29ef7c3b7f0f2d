"""Generates the two CUDA kernels of a stencil.

`stream` takes many steps in one pass, far from any edge. Each thread keeps a few cells of a few planes of
each version in registers, and gets its neighbours' along x by shuffle and along y through shared memory.
`step` takes one step anywhere, for the thin blocks that are left.
"""

import itertools
from typing import NamedTuple

from onemesh.science.expressions.printer import Printer, scalar_prelude
from onemesh.science.expressions.program import Offset
from onemesh.science.stencil.scheme import Scheme
from onemesh.science.stencil.worker.patches import as_zyx
from onemesh.science.stencil.worker.pipeline import Pipeline, Stage, Version

_COMMON = """
typedef long long offset;
struct Range { offset start, stop; };
struct Patch { real *data; Range block[3]; offset strides[2]; };
struct Arguments {
    Range block[3];
    offset shape[3], first, tiles[2], planes;
    Patch sources[FIELDS], targets[OUTPUTS];
    double constants[FIELDS][3][2];
};
__device__ __forceinline__ offset clamp(offset at, Range range) {
    return at < range.start ? range.start : at >= range.stop ? range.stop - 1 : at;
}
__device__ __forceinline__ bool holds(Range range, offset at) { return range.start <= at && at < range.stop; }
__device__ __forceinline__ real *cell(const Patch &patch, offset z, offset y, offset x) {
    return patch.data + (z - patch.block[0].start) * patch.strides[0]
        + (y - patch.block[1].start) * patch.strides[1] + (x - patch.block[2].start);
}
"""

_RUNS = """
struct alignas(WIDTH * sizeof(real) < 16 ? WIDTH * sizeof(real) : 16) Cells { real at[WIDTH]; };
__device__ __forceinline__ bool is_whole(const real *address, Range range, offset x) {
    return range.start <= x && x + WIDTH <= range.stop && (unsigned long long)address % alignof(Cells) == 0;
}
// Cells outside the patch feed only results that are thrown away, so any value will do.
__device__ __forceinline__ Cells load(const Patch &patch, offset z, offset y, offset x) {
    const real *row = cell(patch, clamp(z, patch.block[0]), clamp(y, patch.block[1]), 0);
    if (is_whole(row + x, patch.block[2], x)) return *(const Cells *)(row + x);
    Cells cells;
#pragma unroll
    for (int i = 0; i < WIDTH; i++) cells.at[i] = row[clamp(x + i, patch.block[2])];
    return cells;
}
__device__ __forceinline__ void store(real *address, Range range, offset x, const Cells cells) {
    if (is_whole(address, range, x)) { *(Cells *)address = cells; return; }
#pragma unroll
    for (int i = 0; i < WIDTH; i++) if (holds(range, x + i)) address[i] = cells.at[i];
}
"""


class Tile(NamedTuple):
    """A thread holds `height` by `width` cells of a plane. Warps lie along y in 3-D, else along x."""

    height: int
    width: int
    warps: int

    def useful(self, pipeline: Pipeline) -> tuple[int, int]:
        """How many rows and columns of results a tile gives."""
        _, (below, above), (left, right) = as_zyx(pipeline.halo, (0, 0))
        rows = self.warps * self.height - below - above if pipeline.scheme.ndim == 3 else 1
        return rows, (32 - -(-left // self.width) - -(-right // self.width)) * self.width


def choose_tile(pipeline: Pipeline) -> Tile | None:
    """The largest tile that fits in registers and shared memory, unless most of it would be overlap."""
    scheme = pipeline.scheme
    planes = sum(max(_window(pipeline, version) - 1, 1) for version in pipeline.margins) + len(pipeline.halos)
    tiles = [Tile(1, width, 4) for width in (4, 2, 1)]
    if scheme.ndim == 3:
        tiles = [Tile(4, 4, 8), Tile(4, 2, 8), Tile(4, 1, 8), Tile(2, 1, 16), Tile(1, 1, 16)]
    for tile in tiles:
        cells, (rows, columns) = tile.height * tile.width, tile.useful(pipeline)
        registers = planes * cells * scheme.dtype.itemsize // 4
        slots = max((len(_shared_rows(pipeline, stage, tile)) for stage in pipeline.stages), default=0)
        shared = 2 * slots * tile.warps * 32 * tile.width * scheme.dtype.itemsize
        whole = 32 * cells * (tile.warps if scheme.ndim == 3 else 1)
        fits = registers <= (176 if tile.warps <= 8 else 80) and shared <= 48 << 10
        small = cells * len(pipeline.stages) * len(scheme.program.nodes) <= 6000
        if fits and small and rows > 0 and 3 * rows * columns >= whole:
            return tile
    return None


def step_source(scheme: Scheme) -> str:
    def load(field: int, offset: Offset) -> str:
        z, y, x = as_zyx(offset, 0)
        return f"read{field}(a, z + {z}, y + {y}, x + {x})"

    printer = Printer()
    names = printer.emit(scheme.kernel_program, load, "scalars[{}]".format)
    lines = [_head(scheme)]
    for field in scheme.reaches:
        lines.append(
            f"__device__ __forceinline__ real read{field}"
            "(const Arguments &a, offset z, offset y, offset x) {"
        )
        sides = as_zyx(scheme.sides[field], ("periodic", "periodic"))
        # At a corner, the last axis decides.
        for axis, end in itertools.product((2, 1, 0), (0, 1)):
            name, edge, side = "zyx"[axis], f"(a.shape[{axis}] - 1)" if end else "0", sides[axis][end]
            actions = {
                "replicate": f"{name} = {edge};",
                "reflect": f"{name} = 2 * {edge} - {name};",
                "periodic": ";",
            }
            constant = f"return a.constants[{field}][{axis}][{end}];"
            action = actions[side] if isinstance(side, str) else constant
            lines.append(f"{'else ' * end}if ({name} {'>' if end else '<'} {edge}) {action}")
        lines.append(f"return *cell(a.sources[{field}], z, y, x); }}")
    lines += [
        'extern "C" __global__ void step(const Arguments a, const real *__restrict__ scalars) {',
        "const offset width = a.block[2].stop - a.block[2].start;",
        "const offset height = a.block[1].stop - a.block[1].start;",
        "const offset index = (offset)blockIdx.x * blockDim.x + threadIdx.x, row = index / width;",
        "const offset x = a.block[2].start + index % width, y = a.block[1].start + row % height;",
        "const offset z = a.block[0].start + row / height;",
        "if (z >= a.block[0].stop) return;",
        *printer.lines,
        *(f"*cell(a.targets[{field}], z, y, x) = {name};" for field, name in zip(scheme.computed, names)),
        "}",
    ]
    return "\n".join(lines)


def stream_source(pipeline: Pipeline, tile: Tile) -> str:
    scheme, rows = pipeline.scheme, range(tile.height)
    (before, after), (below, _), (left, _) = as_zyx(pipeline.halo, (0, 0))
    useful_rows, useful_columns = tile.useful(pipeline)
    slots = max([1, *(len(_shared_rows(pipeline, stage, tile)) for stage in pipeline.stages)])
    deepest = max(_window(pipeline, version) for version in pipeline.margins)
    lines = [
        _head(scheme),
        f"#define WIDTH {tile.width}",
        _RUNS,
        f'extern "C" __global__ void __launch_bounds__({32 * tile.warps})',
        "stream(const Arguments a, const real *__restrict__ scalars) {",
        f"__shared__ real shared[2][{slots}][{tile.warps}][WIDTH][32];",
        "const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;",
        f"const offset tile = (offset)blockIdx.x{'' if scheme.ndim == 3 else f' * {tile.warps} + warp'};",
        f"const offset x0 = a.first + tile % a.tiles[1] * {useful_columns};",
        f"const offset y0 = a.block[1].start + tile / a.tiles[1] % a.tiles[0] * {useful_rows};",
        "const offset z0 = a.block[0].start + tile / a.tiles[1] / a.tiles[0] * a.planes;",
        f"const offset x = x0 + (lane - {-(-left // tile.width)}) * WIDTH;",
        f"const offset y = y0 + {f'warp * {tile.height} - {below}' if scheme.ndim == 3 else 0};",
        f"const bool is_useful = x >= x0 && x < x0 + {useful_columns};",
        *(f"const real scalar{index} = scalars[{index}];" for index in range(scheme.program.num_scalars)),
        *(f"Cells {_name(v)}[{_window(pipeline, v)}][{tile.height}] = {{}};" for v in pipeline.margins),
    ]

    def fetch(field: int, front: str) -> list[str]:
        z = f"{front} + {_lead(pipeline, Version(field, 0))}"
        return [f"next{field}[{row}] = load(a.sources[{field}], {z}, y + {row}, x);" for row in rows]

    for field in pipeline.halos:
        lines += [f"Cells next{field}[{tile.height}];", *fetch(field, f"z0 - {before + after}")]
    # Unrolled by the depth of the windows, their rotation moves no register.
    lines += [
        f"#pragma unroll {deepest if deepest <= 3 else 1}",
        f"for (int done = {-before - after}; done < (int)a.planes; done++) {{",
        "const offset z = z0 + done;",
    ]
    for version in pipeline.margins:
        for plane, row in itertools.product(range(_window(pipeline, version) - 1), rows):
            lines.append(f"{_name(version)}[{plane}][{row}] = {_name(version)}[{plane + 1}][{row}];")
    for field in pipeline.halos:
        lines += [f"{_newest(pipeline, Version(field, 0))}[{row}] = next{field}[{row}];" for row in rows]
        lines += fetch(field, "z + 1")
    for index, stage in enumerate(pipeline.stages):
        lines += ["{", *_stage(pipeline, stage, tile, f"shared[{index % 2}]"), "}"]
    if scheme.ndim == 3 and len(pipeline.stages) % 2:
        lines.append("__syncthreads();")
    for row in rows:
        inside = f"y + {row} >= y0 && y + {row} < y0 + {useful_rows} && y + {row} < a.block[1].stop"
        lines.append(f"if (is_useful && done >= 0 && z < a.block[0].stop && {inside}) {{")
        for field, version in enumerate(pipeline.results):
            cells = f"{_name(version)}[{_plane(pipeline, version, 0)}][{row}]"
            lines.append(f"store(cell(a.targets[{field}], z, y + {row}, x), a.block[2], x, {cells});")
        lines.append("}")
    return "\n".join([*lines, "}}"])


def _stage(pipeline: Pipeline, stage: Stage, tile: Tile, shared: str) -> list[str]:
    scheme, lead = pipeline.scheme, _lead(pipeline, stage.writes[0])
    slots = _shared_rows(pipeline, stage, tile)
    lines = [
        f"{shared}[{slot}][warp][{column}][lane] = {_name(version)}[{plane}][{row}].at[{column}];"
        for (version, plane, row), slot in slots.items()
        for column in range(tile.width)
    ]
    lines += ["__syncthreads();"] * (scheme.ndim == 3)
    printer, results = Printer(), []
    for cell in itertools.product(range(tile.height), range(tile.width)):

        def load(field: int, offset: Offset, cell: tuple[int, int] = cell) -> str:
            version, (z, y, x) = stage.reads[field], as_zyx(offset, 0)
            plane = _plane(pipeline, version, lead + z)
            (warps, row), (lanes, column) = divmod(cell[0] + y, tile.height), divmod(cell[1] + x, tile.width)
            if warps:
                slot, warp = slots[version, plane, row], f"(warp + {warps}) & {tile.warps - 1}"
                return f"{shared}[{slot}][{warp}][{column}][(lane + {lanes}) & 31]"
            own = f"{_name(version)}[{plane}][{row}].at[{column}]"
            return f"__shfl_sync(0xffffffff, {own}, (lane + {lanes}) & 31)" if lanes else own

        for version, name in zip(stage.writes, printer.emit(scheme.kernel_program, load, "scalar{}".format)):
            results.append(f"{_newest(pipeline, version)}[{cell[0]}].at[{cell[1]}] = {name};")
    return lines + printer.lines + results


def _shared_rows(pipeline: Pipeline, stage: Stage, tile: Tile) -> dict[tuple[Version, int, int], int]:
    """The rows of its registers that a thread must show to other warps, and a slot for each."""
    slots: dict[tuple[Version, int, int], int] = {}
    for field, version in stage.reads.items():
        for z, y, _ in (as_zyx(offset, 0) for offset in pipeline.scheme.program.offsets(field)):
            plane = _plane(pipeline, version, _lead(pipeline, stage.writes[0]) + z)
            for row in range(y, y + tile.height):
                if not 0 <= row < tile.height:
                    slots.setdefault((version, plane, row % tile.height), len(slots))
    return slots


def _head(scheme: Scheme) -> str:
    counts = f"#define FIELDS {len(scheme.boundaries)}\n#define OUTPUTS {scheme.num_outputs}\n"
    return scalar_prelude(scheme.dtype) + counts + _COMMON


def _name(version: Version) -> str:
    return f"field{version.field}_{version.step}"


def _window(pipeline: Pipeline, version: Version) -> int:
    return pipeline.window(version) if pipeline.scheme.ndim > 1 else 1


def _lead(pipeline: Pipeline, version: Version) -> int:
    """How many planes ahead of the results a version is computed."""
    return as_zyx(pipeline.margins[version], (0, 0))[0][1]


def _plane(pipeline: Pipeline, version: Version, ahead: int) -> int:
    return _window(pipeline, version) - 1 - _lead(pipeline, version) + ahead


def _newest(pipeline: Pipeline, version: Version) -> str:
    return f"{_name(version)}[{_window(pipeline, version) - 1}]"
