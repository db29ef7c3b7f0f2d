"""Attention over a sequence that `cp` splits. Keys and values go round a ring of workers, behind the compute.

Each worker attends to one block of keys at a time, and merges the results by their log-sum-exps. In the backward pass
the gradients of a block travel behind it, and end where it began.

Under a causal mask, late queries see more keys than early ones. So the workers at equal distances from the two ends
of the sequence first swap the second halves of their positions. At every turn of the ring, all then have equal work.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh import devices
from onemesh.comm.work import Work
from onemesh.layout import spans
from onemesh.layout.batches import axes_named
from onemesh.layout.layout import Layout, Split
from onemesh.ops.nn.attention_kernels import backend_for, empty_result
from onemesh.ops.results import wide
from onemesh.runtime.worker.spmd import communicator
from onemesh.torch_compat.attention import Problem

# Heads go round in several groups, so that the blocks under way take a fraction of the memory of a worker's own.
MOST_ROUNDS, _LEAST_ROUND_BYTES = 4, 1 << 14

Range = tuple[int, int]


def suits(queries: Layout, keys: Layout) -> bool:
    axes, splits = axes_named(queries.mesh, "cp"), (queries.splits[-2], keys.splits[-2])
    regular = all(split.axes == axes and split.in_order and split.extremes[0] > 1 for split in splits)
    return bool(axes) and regular and not queries.has_empty_piece


class Shares(NamedTuple):
    """How the positions lie, and whether workers swap halves of them."""

    queries: Split
    keys: Split
    swapped: bool

    def ranges(self, split: Split, rank: int) -> list[Range]:
        """What a worker has after the swap."""
        (own,), (other,) = split.parts[rank], split.parts[-1 - rank]
        return sorted([(own[0], sum(own) // 2), (sum(other) // 2, other[1])]) if self.swapped else [own]

    def dealt(self, split: Split) -> Split:
        return Split(split.axes, [spans.joined(self.ranges(split, rank)) for rank in range(split.count)])


class _Ring:
    def __init__(self, shares: Shares, causal: bool, scale: float) -> None:
        self._comm, self._shares, self._causal, self._scale = communicator(), shares, causal, scale
        self.rank, self.size = self._comm.rank, self._comm.size

    def swapped(self, split: Split, *pieces: Tensor) -> list[Tensor]:
        """Each with the positions that `Shares.ranges` gives."""
        other = self.size - 1 - self.rank
        if not self._shares.swapped or other == self.rank:
            return [piece.contiguous() for piece in pieces]
        (own,), (theirs,) = split.parts[self.rank], split.parts[other]
        kept, coming = sum(own) // 2 - own[0], theirs[1] - sum(theirs) // 2
        halves = [_with_length(piece, coming) for piece in pieces]
        self._comm.exchange([(other, x[..., kept:, :]) for x in pieces], [(other, half) for half in halves])
        order = 1 if self.rank < other else -1
        return [torch.cat([x[..., :kept, :], half][::order], -2) for x, half in zip(pieces, halves)]

    def swap_back(self, split: Split, results: Sequence[Tensor], pieces: Sequence[Tensor]) -> None:
        other, (own,) = self.size - 1 - self.rank, split.parts[self.rank]
        if self._shares.swapped and other != self.rank:
            kept = sum(own) // 2 - own[0]
            sizes, order = [kept, results[0].shape[-2] - kept], 1 if self.rank < other else -1
            results, halves = zip(*(x.split(sizes[::order], -2)[::order] for x in results))
            sends = [(other, half.to(piece.dtype)) for half, piece in zip(halves, pieces)]
            self._comm.exchange(sends, [(other, piece[..., kept:, :]) for piece in pieces])
        for piece, result in zip(pieces, results):
            piece[..., : result.shape[-2], :] = result

    def pass_on(self, tensors: Sequence[Tensor], turn: int) -> tuple[Work, list[Tensor]]:
        """Start sending what belongs to this turn's block, and receiving the like for the next."""
        length = spans.length(tuple(self._keys(turn + 1)))
        coming = [_with_length(tensor, length) for tensor in tensors]
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        sends, receives = [(after, x) for x in tensors], [(before, x) for x in coming]
        return self._comm.exchange(sends, receives, async_op=True), coming

    def blocks(self, *block: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Each turn, with its keys and values. The next are under way meanwhile."""
        for turn in range(self.size - 1):
            work, coming = self.pass_on(block, turn)
            yield turn, block
            work.wait()
            block = tuple(coming)
        yield self.size - 1, block

    def _keys(self, turn: int) -> list[Range]:
        return self._shares.ranges(self._shares.keys, (self.rank - turn) % self.size)

    def problems(
        self, turn: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> Iterator[tuple[slice, slice, Problem]]:
        """For each run of queries and of keys in which some query sees some key: their places, and their attention."""
        for rows, (first, end) in _placed(self._shares.ranges(self._shares.queries, self.rank)):
            for columns, (start, stop) in _placed(self._keys(turn)):
                own, is_diagonal = None, self._causal and start == first
                if self._causal and start >= end:
                    continue
                if self._causal and stop - 1 > first and not is_diagonal:
                    own = torch.ones(end - first, stop - start, dtype=torch.bool, device=q.device)
                    own.tril_(first - start)
                elif mask is not None:
                    own = _part(_part(mask, -2, rows), -1, slice(start, stop))
                    own = own.expand(*own.shape[:-1], stop - start)
                    # Only a host can look at the mask without waiting.
                    if own.dtype is torch.bool and devices.get(own.device).is_host and not own.any():
                        continue
                tensors = q[..., rows, :], k[..., columns, :], v[..., columns, :]
                yield rows, columns, Problem(*tensors, own, is_diagonal, self._scale)


def _with_length(like: Tensor, length: int) -> Tensor:
    return like.new_empty((*like.shape[:-2], length, like.shape[-1]))


def _placed(ranges: Sequence[Range]) -> Iterator[tuple[slice, Range]]:
    offset = 0
    for start, stop in ranges:
        yield slice(offset, offset := offset + stop - start), (start, stop)


def _part(mask: Tensor, dim: int, part: slice) -> Tensor:
    broadcasts = mask.ndim < -dim or mask.shape[dim] == 1
    return mask if broadcasts else mask.narrow(dim, part.start, part.stop - part.start)


def rounds(keys: Sequence[int], itemsize: int, longest: int) -> tuple[int, int]:
    """For a piece of the keys of this shape: the dimension that is cut, and into how many parts. All workers agree."""
    dim = next((dim for dim in (-3, -4) if len(keys) >= -dim and keys[dim] > 1), None)
    nbytes = math.prod(keys[:-2]) * longest * keys[-1] * itemsize
    return (
        (-1, 1) if dim is None else (dim, max(1, min(keys[dim], MOST_ROUNDS, nbytes // _LEAST_ROUND_BYTES)))
    )


def _in_rounds(
    shares: Shares, like_q: Sequence[Tensor], like_k: Sequence[Tensor], mask: Tensor | None
) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor], Tensor | None]]:
    k = like_k[0]
    dim, count = rounds(k.shape, k.itemsize, shares.keys.extremes[1])
    if count == 1:
        yield like_q, like_k, mask
        return
    group = like_q[0].shape[dim] // k.shape[dim]
    for ((start, stop),) in spans.balanced(spans.between(0, k.shape[dim]), count):
        queries = [x.narrow(dim, start * group, (stop - start) * group) for x in like_q]
        own = None if mask is None else _part(mask, dim, slice(start * group, stop * group))
        yield queries, [x.narrow(dim, start, stop - start) for x in like_k], own


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    shares: Shares,
    scale: float,
    backends: Sequence[int],
    saving: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    ring, result = _Ring(shares, causal, scale), empty_result(q, k, v)
    total = q.new_empty((*q.shape[:-1], 1), dtype=wide(q.dtype))
    for (queries, *outputs), own, own_mask in _in_rounds(shares, (q, result, total), (k, v), mask):
        (queries,) = ring.swapped(shares.queries, queries)
        merged = _Merged(queries, v.shape[-1])
        for turn, block in ring.blocks(*ring.swapped(shares.keys, *own)):
            for rows, _, problem in ring.problems(turn, queries, *block, own_mask):  # type: ignore[call-arg]
                merged.add(rows, problem, *backend_for(problem, backends).forward(problem))
        ring.swap_back(shares.queries, merged.finish(), outputs)
    return (result, total) if saving else result


class _Merged:
    """For each query, the sum of the blocks' results and of their weights, both divided by `exp(peak)`."""

    def __init__(self, q: Tensor, features: int) -> None:
        self._sum = q.new_zeros((*q.shape[:-1], features), dtype=wide(q.dtype))
        self._weight = self._sum.new_zeros((*q.shape[:-1], 1))
        self._peak = torch.full_like(self._weight, -torch.inf)

    def add(self, rows: slice, problem: Problem, result: Tensor, total: Tensor) -> None:
        # A bias of -1e9 drowns the scores, and the logarithm of the keys' number too. Such rows are plain means.
        keys = problem.k.shape[-2]
        level = total[..., None] - math.log(keys)
        if (mask := problem.mask) is not None:
            blind = ~(mask if mask.dtype is torch.bool else mask != -torch.inf).any(-1, keepdim=True)
            level, result = level.masked_fill(blind, -torch.inf), result.masked_fill_(blind, 0)
        own, weight, peak = (x[..., rows, :] for x in (self._sum, self._weight, self._peak))
        highest = torch.maximum(peak, level)
        base = highest.masked_fill(highest == -torch.inf, 0)
        old, new = (peak - base).exp_(), (level - base).exp_().mul_(keys)
        own.mul_(old).addcmul_(result, new)
        weight.mul_(old).add_(new)
        peak.copy_(highest)

    def finish(self) -> tuple[Tensor, Tensor]:
        """The result and its log-sum-exp. Both are 0 for a query that sees no key."""
        blind = self._weight == 0
        weight = self._weight.masked_fill_(blind, 1)
        return self._sum.div_(weight), self._peak.masked_fill_(blind, 0) + weight.log()


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    shares: Shares,
    scale: float,
    backends: Sequence[int],
    gradient: Tensor,
    result: Tensor,
    total: Tensor,
) -> tuple[Tensor, ...]:
    ring, by_q, by_k, by_v = _Ring(shares, causal, scale), *(empty_result(x, x, x) for x in (q, k, v))
    like_q = (q, gradient, result, total.masked_fill(total == -torch.inf, 0), by_q)
    for (*given, own_by_q), own, own_mask in _in_rounds(shares, like_q, (k, v, by_k, by_v), mask):
        queries, *saved = ring.swapped(shares.queries, *given)
        by_queries, arriving = torch.zeros_like(queries, dtype=wide(q.dtype)), None
        for turn, block in ring.blocks(*ring.swapped(shares.keys, *own[:2])):
            sums = [torch.zeros_like(x, dtype=wide(x.dtype)) for x in block]
            for rows, columns, problem in ring.problems(turn, queries, *block, own_mask):  # type: ignore[call-arg]
                own_gradient, own_result, own_total = (x[..., rows, :] for x in saved)
                kernel = backend_for(problem, backends, in_blocks=True).backward
                found = kernel(problem, own_gradient, own_result, own_total.squeeze(-1))
                for into, part, addend in zip((by_queries, *sums), (rows, columns, columns), found):
                    into[..., part, :] += addend
            if arriving is not None:
                arriving[0].wait()
                sums = [earlier.add_(addend) for earlier, addend in zip(arriving[1], sums)]
            arriving = ring.pass_on(sums, turn)
        assert arriving is not None
        ring.swap_back(shares.queries, [by_queries], [own_by_q])
        arriving[0].wait()
        ring.swap_back(shares.keys, arriving[1], own[2:])
    return by_q, by_k, by_v
