"""What the kernels cost that talk to other workers themselves. Tokens are taken to choose their experts at random."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from onemesh.ops.indexing import rows
from onemesh.ops.nn import ring_attention
from onemesh.runtime.protocol.commands import Piece, Step


class Cost(NamedTuple):
    sent: float = 0.0  # bytes
    pattern: str = "all_to_all"
    hidden: bool = False  # behind the kernel's own arithmetic
    scratch: float = 0.0  # bytes
    launches: int = 0
    attention: float = 0.0  # see `trace.KERNEL`
    keys: int = 0


def cost_of(step: Step, inputs: Sequence[Piece]) -> Cost:
    """Evenly loaded experts have their rows already, so a grouped product sends nothing."""
    if step.function is rows.take_rows or step.function is rows.put_rows:
        return _of_rows(step, inputs)
    if step.function is ring_attention.forward or step.function is ring_attention.backward:
        return _of_ring(step, inputs)
    return Cost()


def _of_rows(step: Step, inputs: Sequence[Piece]) -> Cost:
    workers, table = len(step.group), inputs[0].nbytes
    entries = next(filter(None, step.outputs)) if step.function is rows.take_rows else inputs[-1]
    # A row that has chosen several experts of one worker travels once.
    choices = entries.nbytes / max(table, 1)
    distinct = min(table * workers * (1 - (1 - 1 / workers) ** choices), entries.nbytes)
    return Cost(distinct * (workers - 1) / workers, scratch=2 * distinct, launches=workers)


def _of_ring(step: Step, inputs: Sequence[Piece]) -> Cost:
    (q, k, v), workers = inputs[:3], len(step.group)
    arguments: Any = step.args
    causal, shares = arguments[4:6]
    is_backward, keys = step.function is ring_attention.backward, k.shape[-2] * workers
    block, result = k.nbytes + v.nbytes, q.nbytes * v.shape[-1] / q.shape[-1]
    wide = max(4 / q.dtype.itemsize, 1)
    if is_backward:
        circulating, halves = block * (workers - 1 + wide * workers), 2 * (q.nbytes + result + block)
        scratch = q.nbytes * (1.5 + wide) + 2 * result + block * (2.5 + 2 * wide)
    else:
        circulating, halves = block * (workers - 1), q.nbytes + result + block
        scratch = q.nbytes + result * (0.5 + wide) + 2 * block
    if is_backward or len(step.outputs) > 1:
        halves += q.nbytes * wide / q.shape[-1]  # the log-sum-exps
    rounds = ring_attention.rounds(k.shape, k.dtype.itemsize, k.shape[-2])[1]
    return Cost(
        circulating + shares.swapped * halves / 2 * (workers - workers % 2) / workers,
        "ring",
        hidden=True,
        scratch=scratch / rounds,
        launches=rounds * workers * 8,
        attention=(1.0 if causal else 2.0) * (5 if is_backward else 2) * math.prod(q.shape) * keys,
        keys=keys // workers,
    )
