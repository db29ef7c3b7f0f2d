"""Adds the gradient of a tied embedding to the head's in place. Dense, it would be a table of mostly zeros."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor

from onemesh.runtime.protocol.commands import Input, Instruction, Run


def add_rows(total: Tensor, gradient: Tensor, indices: Tensor, padding: int) -> Tensor:
    indices, rows = indices.reshape(-1), gradient.reshape(-1, total.shape[1])
    return total.index_add_(0, indices, rows.masked_fill((indices == padding)[:, None], 0))


def added_in_place(instructions: Sequence[Instruction], kept: Collection[int]) -> list[Instruction]:
    """The same work. `kept` are the slots that outlast the graph."""
    uses = Counter([*kept, *(slot for instruction in instructions for slot in instruction.inputs)])
    # Values with memory of their own, which one instruction reads and nothing else ever sees.
    spare: dict[int, tuple[tuple[int, ...], object]] = {}  # with their shapes and dtypes
    result: list[Instruction] = []
    for instruction in instructions:
        kinds = {spare.get(slot) for slot in instruction.inputs}
        if len(kinds) == 1 and None not in kinds and (joined := _joined(result[-1], instruction)):
            result[-1] = instruction = joined
        else:
            result.append(instruction)
        if instruction.kind is Run and _has_own_memory(instruction, spare):
            (slot,), (piece,) = instruction.outputs, instruction.parts[0].outputs
            if uses[slot] == 1:
                spare[slot] = piece.shape, piece.dtype
    return result


def _has_own_memory(instruction: Instruction, spare: Collection[int]) -> bool:
    function = instruction.parts[0].function
    if function == "aten.t.default":
        return instruction.inputs[0] in spare
    return function in ("aten.mm.default", "aten.embedding_dense_backward.default", add_rows)


def _joined(lookup: Instruction, add: Instruction) -> Instruction | None:
    if lookup.kind is not Run or add.kind is not Run or lookup.scalars or add.scalars:
        return None
    first, second = lookup.parts[0], add.parts[0]
    if (first.function, second.function) != ("aten.embedding_dense_backward.default", "aten.add.Tensor"):
        return None
    gradient, indices, _, padding, by_frequency = first.args
    others = [slot for slot in add.inputs if slot not in lookup.outputs]
    if by_frequency or second.kwargs or len(add.inputs) != 2 or len(others) != 1:
        return None
    # In half precision, each row that is added by itself would be rounded.
    if (piece := second.outputs[0]).dtype.itemsize < 4 or 0 in piece.shape:
        return None
    inputs = [others[0], lookup.inputs[gradient.index], lookup.inputs[indices.index]]
    args = (Input(0), Input(1), Input(2), padding)
    step = replace(first, function=add_rows, args=args, outputs=[piece], writes=(0,))
    return replace(lookup, parts=[step], inputs=inputs, outputs=add.outputs)
