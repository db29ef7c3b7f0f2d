"""A worker's time loop for a stencil, which overlaps halo exchanges with computing.

Each round sends its halos, computes the interior, waits, and computes the rim: the cells that read a halo.
"""

from collections.abc import Sequence
from typing import Protocol

import torch

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.devices.kernel_cache import NoCompiler
from onemesh.devices.side_stream import SideStream
from onemesh.layout import blocks
from onemesh.layout.blocks import Block
from onemesh.science.expressions.tracing import Scalar
from onemesh.science.stencil.scheme import Scheme, StencilCall
from onemesh.science.stencil.worker.cpu_engine import CpuEngine
from onemesh.science.stencil.worker.cuda_engine import CudaEngine
from onemesh.science.stencil.worker.halo_exchange import Exchange
from onemesh.science.stencil.worker.patches import Patch, Sources, Task, alias, copier, in_turn, repeats
from onemesh.science.stencil.worker.pipeline import Pipeline, choose_depths, pipeline_of, without_halos
from onemesh.science.stencil.worker.torch_engine import TorchEngine
from onemesh.science.stencil.worker.workspace import Workspace

# From this many steps on, it pays little to find the results' memory already touched.
_SAVE_MEMORY_FROM = 8
_MOST_IDLE = 32
_INPUT = -1  # the state that is the caller's fields; states 0 and 1 are the loop's own buffers

idle_loops: dict[tuple[StencilCall, int, int, torch.device, int], "Loop"] = {}


class Engine(Protocol):
    works_in_place: bool

    def prepare(self, pipeline: Pipeline, sources: Sources, targets: Sequence[Patch], block: Block) -> Task:
        """The task that writes the results of `pipeline` on `block` into `targets`."""


def advance(
    comm: Communicator | None,
    run: StencilCall,
    steps: int,
    fields: Sequence[torch.Tensor],
    scalars: Sequence[Scalar],
) -> list[torch.Tensor]:
    """This worker's pieces of the outputs after `steps` steps. The fields are left as they are."""
    scheme, device, rank = run.scheme, fields[0].device, comm.rank if comm else 0
    if comm is not None:
        comm.connect()  # also for those that exchange nothing
    if not steps or not fields[0].numel():
        return [field.to(scheme.dtype, copy=True) for field in fields[: scheme.num_outputs]]
    if any(field.device != device for field in fields):
        raise ValueError(f"The fields must be on one device, not on {[str(x.device) for x in fields]}.")
    fields = [field.to(scheme.dtype).resolve_neg().contiguous() for field in fields]
    # A running loop is out of the table: no other thread shares it, and one that fails is not used again.
    key = (run, steps, rank, device, torch.get_num_threads())
    with torch.inference_mode(False), torch.no_grad():
        if loop := idle_loops.pop(key, None):
            loop.space.restore(fields)
        else:
            loop = Loop(run, steps, rank, fields)
        outputs = [alias(output) for output in loop.run(comm, scalars)]
        loop.space.release()
    idle_loops[key] = loop
    for oldest in list(idle_loops)[:-_MOST_IDLE]:
        idle_loops.pop(oldest, None)
    return outputs


def _set_scalars(target: torch.Tensor, scalars: Sequence[Scalar]) -> None:
    numbers = [0.0 if isinstance(value, torch.Tensor) else value for value in scalars]
    target.copy_(devices.get(target.device).constant(numbers, torch.float64))
    for index, value in enumerate(scalars):
        if isinstance(value, torch.Tensor):
            target[index].copy_(value.reshape(()))


def engine_for(scheme: Scheme, scalars: torch.Tensor, space: Workspace, width: int) -> Engine:
    return CpuEngine(scheme, scalars, space, width) if scalars.is_cpu else CudaEngine(scheme, scalars, space)


class Loop:
    """Steps one piece. The state starts in the inputs, and then lives in one buffer, or two in turn."""

    def __init__(self, run: StencilCall, steps: int, rank: int, fields: Sequence[torch.Tensor]) -> None:
        scheme, tiling = run.scheme, run.tiling
        self.scheme, self.tiling, self.rank, self.piece = scheme, tiling, rank, tiling.pieces[rank]
        self.halo_depth, self.steps_per_pass = choose_depths(run, fields[0].device.type)
        self._steps, self.space = steps, Workspace(scheme.dtype, fields[0].device, steps >= _SAVE_MEMORY_FROM)
        self.inputs = [self.space.on_input(field, self.piece) for field in fields]
        self.scalars = fields[0].new_empty(scheme.program.num_scalars)
        self.engine = engine_for(scheme, self.scalars, self.space, fields[0].shape[-1])
        self._states = {_INPUT: dict(enumerate(self.inputs))}
        self._rounds: dict[tuple[int, int], _Round] = {}
        self._exchanges: dict[int, list[Exchange]] = {}

    def run(self, comm: Communicator | None, scalars: Sequence[Scalar]) -> list[torch.Tensor]:
        _set_scalars(self.scalars, scalars)
        full, rest = divmod(self._steps, self.halo_depth)
        at, previous = _INPUT, 0
        for index in range(full + bool(rest)):
            depth = self.halo_depth if index < full else rest
            if (depth, at) not in self._rounds:
                self._rounds[depth, at] = self._plan(depth, at)
            round = self._rounds[depth, at]
            round.run(comm, with_coefficients=depth != previous)
            at, previous = round.end, depth
        return [self.state(at)[field].data for field in range(self.scheme.num_outputs)]

    def state(self, at: int) -> dict[int, Patch]:
        if at not in self._states:
            outputs = (self.space.blank(self.piece, result=True) for _ in range(self.scheme.num_outputs))
            self._states[at] = self._states[_INPUT] | dict(enumerate(outputs))
        return self._states[at]

    def exchanges(self, depth: int) -> list[Exchange]:
        """For the fields that change, and for the coefficients, whose halos are needed only once."""
        if depth not in self._exchanges:
            pipeline, fields = pipeline_of(self.scheme, depth), range(len(self.inputs))
            self._exchanges[depth] = [
                Exchange(pipeline, self.tiling, self.rank, some, self.space)
                for some in (fields[: self.scheme.num_outputs], fields[self.scheme.num_outputs :])
            ]
        return self._exchanges[depth]

    def _plan(self, depth: int, at: int) -> "_Round":
        try:
            return _Round(self, depth, at)
        except NoCompiler as error:
            compiler_failures.setdefault(self.scalars.device.type, str(error))
            self.engine = TorchEngine(self.scheme, self.scalars)
            return _Round(self, depth, at)


# Why this process runs torch ops instead of kernels, by device type.
compiler_failures: dict[str, str] = {}


class _Round:
    """`depth` steps, with one exchange."""

    def __init__(self, loop: Loop, depth: int, start: int) -> None:
        scheme, piece, engine, before = loop.scheme, loop.piece, loop.engine, loop.state(start)
        outputs = range(scheme.num_outputs)
        self._side = SideStream(loop.scalars.device, "rim")
        self._exchanges = [(exchange, copier(exchange.packing(before))) for exchange in loop.exchanges(depth)]

        # Each pass reaches a smaller interior, because it has no halos. An axis that is whole needs none.
        passes, interior, self.end = [], piece, start
        for done in range(0, depth, loop.steps_per_pass):
            pipeline = pipeline_of(scheme, min(loop.steps_per_pass, depth - done))
            interior = without_halos(pipeline, interior, piece)
            source = loop.state(self.end)
            self.end = max(self.end, 0) if engine.works_in_place else int(self.end == 0)
            if blocks.volume(interior):
                sources = {
                    field: repeats(source[field], scheme.around(field, interior, margins), scheme.shape)
                    for field, margins in pipeline.halos.items()
                }
                targets = [loop.state(self.end)[field] for field in outputs]
                passes.append(engine.prepare(pipeline, sources, targets, interior))

        # The rim takes all its steps in one pass, from cells that are saved before the interior is written.
        pipeline, after = pipeline_of(scheme, depth), [loop.state(self.end)[field] for field in outputs]
        halos = {field: parts for exchange, _ in self._exchanges for field, parts in exchange.halos.items()}
        saves, rims, results = [], [], []
        for block in blocks.shell(piece, interior):
            sources = {}
            for field, margins in pipeline.halos.items():
                own = repeats(before[field], scheme.around(field, block, margins), scheme.shape)
                if field in outputs and start != _INPUT:
                    saved = [loop.space.blank(part.block) for part in own]
                    saves += [(copy.data, part.data) for copy, part in zip(saved, own)]
                    own = saved
                sources[field] = own + halos[field]
            targets = after
            if not loop.scalars.is_cpu and len(passes) > 1:
                # Beside the rim's stream, the earlier passes still use these cells.
                targets = [loop.space.blank(block) for _ in outputs]
                results += [(whole.view(block), part.data) for whole, part in zip(after, targets)]
            rims.append(engine.prepare(pipeline, sources, targets, block))
        self._save, self._interior, self._rim = copier(saves), in_turn(passes), in_turn(rims)
        self._finish = copier(results)

    def run(self, comm: Communicator | None, with_coefficients: bool) -> None:
        exchanges = self._exchanges[: 1 + with_coefficients]
        for _, pack in exchanges:
            pack()
        self._save()
        self._side.fork()
        with self._side.current():
            works = [exchange.start(comm) for exchange, _ in exchanges]
        self._interior()
        with self._side.current():
            for work in filter(None, works):
                work.wait()
            self._rim()
        self._side.join()
        self._finish()
