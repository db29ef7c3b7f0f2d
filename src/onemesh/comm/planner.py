"""Picks the schedule for a request, and takes one rank's share of it."""

from itertools import accumulate, pairwise

from onemesh.comm.lowering import Lowered, Transfer, lower
from onemesh.comm.request import Request


class Planner:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.algorithm: str | None = None

    def plan(self, request: Request, itemsize: int) -> Lowered:
        rank, n, name, root = self.rank, self.size, request.collective, request.root
        counts = request.counts or [request.count // n + (r < request.count % n) for r in range(n)]
        parts = list(pairwise([0, *accumulate(c * itemsize for c in counts)]))
        pairs = [(a, b) for a in range(n) for b in range(n) if a != b]
        whole = (0, request.count * itemsize)
        scatter = [(a, b, parts[b], True) for a, b in pairs]
        gather = [(a, b, parts[a], False) for a, b in pairs]
        rounds = {
            "all_reduce": [scatter, gather],
            "reduce_scatter": [scatter],
            "all_gather": [gather],
            "broadcast": [[(a, b, whole, False) for a, b in pairs if a == root]],
            "reduce": [[(a, b, whole, True) for a, b in pairs if b == root]],
            "gather": [[t for t in gather if t[1] == root]],
            "scatter": [[(a, b, parts[b], False) for a, b in pairs if a == root]],
            "barrier": [],
        }[name]
        own = [
            [Transfer(a + b - rank, *s, a == rank, r) for a, b, s, r in t if rank in (a, b)] for t in rounds
        ]
        return lower(request, rank, itemsize, own)
