"""Chooses the stretches of a graph: runs of steps that Inductor fuses into one kernel. Nothing runs here."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from onemesh import devices
from onemesh.ops.creation import kernels
from onemesh.ops.creation.random import drawn, local_dropout
from onemesh.ops.nn.attention import attend, attend_backward, attend_saving
from onemesh.runtime.protocol.commands import Input, Instruction, LocalDevice, Move, Piece, Run, Scalar, Step
from onemesh.runtime.protocol.functions import resolve
from onemesh.sharding import index_checks, wrappers

# Beside pointwise ops and views. Nothing here can fail on its data, so a fused kernel hides no error.
_LOOPS = frozenset(
    """_to_copy copy_ fill_ zero_ masked_fill masked_fill_ cat sum mean amax amin native_dropout_backward _softmax
    _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm
    native_layer_norm_backward gelu_backward nll_loss_backward slice_backward select_backward stack
    _unsafe_view linalg_vector_norm""".split()  # noqa: SIM905
)
# These end a stretch, unless it is wide.
_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_WRAPPERS = (wrappers.with_zeros, index_checks.guarded)
_ATTENTION = (attend, attend_saving, attend_backward)

# Compiling takes seconds, so it must save this many calls, or keep this much out of memory, in every run.
_LEAST_STEPS, _LEAST_BYTES = 32, 4 << 20
_KERNEL_STEPS = 3  # A call of a kernel costs as much as this many small steps.
_SMALL_BYTES = 32 << 10  # A CPU takes longer to call an op than to work through so much.
_MOST_STEPS = {False: 256, True: 4096}


@dataclass
class Stretch:
    """Steps that one function computes. It gives no views: those that are needed later follow as steps."""

    instructions: list[Instruction]
    inputs: list[int]
    outputs: list[int]
    written: list[int]  # among the inputs

    def dependants(self) -> dict[int, list[int]]:
        """For each input, the outputs and written inputs that are computed from it."""
        sources = {slot: 1 << place for place, slot in enumerate(self.inputs)}
        for instruction in self.instructions:
            mask = functools.reduce(operator.or_, (sources[slot] for slot in instruction.inputs), 0)
            sources.update(dict.fromkeys([*instruction.outputs, *written_by(instruction)], mask))
        results = [*self.outputs, *self.written]
        return {
            slot: [r for r in results if sources[r] >> place & 1] for place, slot in enumerate(self.inputs)
        }


def pieces_of(instruction: Instruction) -> list[Piece]:
    return [piece for piece in instruction.parts[0].outputs if piece is not None]


def written_by(instruction: Instruction) -> list[int]:
    return [instruction.inputs[index] for index in instruction.parts[0].writes]


def is_bound_by_calls(instructions: Sequence[Instruction]) -> bool:
    steps = [step for step in instructions if step.kind is Run and not step.is_view]
    return sum(piece.nbytes for step in steps for piece in pieces_of(step)) < _SMALL_BYTES * len(steps)


def fused(
    instructions: Sequence[Instruction], kept: set[int], wide: bool, runs_per_call: int = 1
) -> list[Instruction | Stretch]:
    """The same work, with stretches where they pay. `kept` are the graph's outputs; `wide` takes in products."""
    if wide:
        instructions = [part for instruction in instructions for part in _split_dropout(instruction)]
    runs = list(_runs(instructions, wide))
    result: list[Instruction | Stretch] = []
    later, ordered = set(kept), [instruction for run, _ in runs for instruction in run]
    # A reshape may copy, so once memory has changed, it matters when a view is made.
    steady = len(list(itertools.takewhile(_reads_only, ordered))) if wide else 0
    views = {x.outputs[0]: x for x in ordered[:steady] if x.is_view and _fusable(x, wide)}
    start = len(ordered)
    for run, fusable in reversed(runs):
        start -= len(run)
        whole = _with_views(run, views, later) if fusable and start <= steady else run
        items = _stretch(whole, later, runs_per_call, wide) if fusable else whole
        run = run if items is whole else whole
        result += reversed(run if items is whole else items)
        later.update(_inputs_of(run))
    return result[::-1]


def _reads_only(instruction: Instruction) -> bool:
    return instruction.kind is Move or (instruction.kind is Run and not written_by(instruction))


def _inputs_of(run: Sequence[Instruction]) -> list[int]:
    own = {slot for instruction in run for slot in instruction.outputs}
    return list(dict.fromkeys(slot for instruction in run for slot in instruction.inputs if slot not in own))


def _with_views(
    run: list[Instruction], views: Mapping[int, Instruction], later: set[int]
) -> list[Instruction]:
    """With the earlier views that it is the last to read. Inside a kernel they cost nothing."""
    taken, wanted = {}, _inputs_of(run)
    while wanted:
        if (slot := wanted.pop()) in views and slot not in later:
            taken[slot] = views[slot]
            wanted += views[slot].inputs
    return [view for slot, view in views.items() if slot in taken] + run


def _split_dropout(instruction: Instruction) -> list[Instruction]:
    """Dropout as a draw, which needs no tensor and so can come before its stretch, and a product."""
    step = instruction.parts[0] if instruction.kind is Run else None
    if step is None or step.function is not local_dropout or len(instruction.outputs) != 2:
        return [instruction]
    x, box, shape, p, key = step.args
    if not isinstance(p, float) or p >= 1:
        return [instruction]
    result, mask = instruction.outputs
    arguments = (box, torch.bool, LocalDevice(), "bernoulli", shape, 1 - p, 1, key)
    draw = replace(step, function=drawn, args=arguments, outputs=step.outputs[1:])
    product = replace(
        step,
        function="aten.native_dropout_backward.default",
        args=(Input(0), Input(1), 1 / (1 - p)),
        outputs=step.outputs[:1],
    )
    inputs = [instruction.inputs[x.index], mask]
    return [
        replace(instruction, parts=[draw], inputs=[], outputs=[mask]),
        replace(instruction, parts=[product], inputs=inputs, outputs=[result], scalars=()),
    ]


def _runs(instructions: Sequence[Instruction], wide: bool) -> Iterator[tuple[list[Instruction], bool]]:
    run: list[Instruction] = []
    views: set[int] = set()
    arriving: set[int] = set()
    made, writes = set[int](), False  # by the run
    for instruction in instructions:
        fusable = _fusable(instruction, wide) and views.isdisjoint(written_by(instruction))
        reads_only = _reads_only(instruction)
        independent = wide and reads_only and not writes and made.isdisjoint(instruction.inputs)
        goes_ahead = independent or (instruction.kind is Run and not instruction.inputs)
        # A stretch waits for all its inputs before it starts, so what can run meanwhile is kept apart.
        waits = not arriving.isdisjoint(instruction.inputs)
        if run and (waits or not (fusable or goes_ahead) or len(run) >= _MOST_STEPS[wide]):
            yield run, True
            run, made, writes = [], set(), False
        if fusable:
            run.append(instruction)
            made.update(instruction.outputs)
            writes |= not reads_only
        else:
            yield [instruction], False
        arriving.difference_update(instruction.inputs)
        if instruction.kind is Move:
            arrives = sum(route.target.nbytes for route in instruction.parts if route.target)
            arriving.update(instruction.outputs if arrives > _SMALL_BYTES * len(instruction.parts) else ())
        elif instruction.is_view:
            views.update(instruction.outputs)
    yield run, True


def _fusable(instruction: Instruction, wide: bool) -> bool:
    if instruction.kind is not Run or any(isinstance(scalar, Scalar) for scalar in instruction.scalars):
        return False
    step: Step = instruction.parts[0]
    function = step.args[0] if step.function in _WRAPPERS else step.function
    if instruction.is_view:
        return function is torch.reshape or (isinstance(function, str) and "as_strided" not in function)
    # Integer arithmetic stays out: compiled, a division by zero would end the worker.
    dtypes = [piece.dtype for piece in pieces_of(instruction)]
    if not all(dtype.is_floating_point or dtype == torch.bool for dtype in dtypes):
        return False
    if not isinstance(function, str):
        return function is kernels.filled or (wide and function in _ATTENTION)
    space, name, *_ = function.split(".")
    tags = getattr(resolve(function), "tags", ()) if space == "aten" else ()
    loop = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    # For a few rows, a CPU has a quicker kernel of ours.
    product = name in _PRODUCTS or (name == "linear" and devices.get(step.device_type).fuses_products)
    return space == "aten" and (loop or name in _LOOPS or (wide and product))


def _stretch(
    run: list[Instruction], later: set[int], runs_per_call: int, wide: bool
) -> Sequence[Instruction | Stretch]:
    needed, after = set(later), []
    for instruction in reversed(run):
        if instruction.is_view and instruction.outputs[0] in needed:
            after.append(instruction)
            needed.update(instruction.inputs)
    steps = [instruction for instruction in run if not instruction.is_view]
    made = {slot: piece for step in steps for slot, piece in zip(step.outputs, pieces_of(step))}
    inner = sum(piece.nbytes for slot, piece in made.items() if slot not in needed)
    calls = len(steps) + max(len(steps) - _KERNEL_STEPS, 0) * (runs_per_call - 1)
    if len(steps) < 2 or (calls < _LEAST_STEPS // (4 if wide else 1) and inner < _LEAST_BYTES):
        return run
    inputs = _inputs_of(run)
    written = {slot for step in steps for slot in written_by(step)}
    outputs = [slot for slot in made if slot in needed]
    stretch = Stretch(run, inputs, outputs, [slot for slot in inputs if slot in written])
    return [stretch, *reversed(after)] if stretch.outputs or stretch.written else run
