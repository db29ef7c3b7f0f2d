"""A stable sort of a vector that is dealt out to all workers of a mesh, in rank order."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from onemesh import devices

_INT64 = torch.iinfo(torch.int64)


def sort(comm: Any, x: torch.Tensor, lengths: Sequence[int], descending: bool) -> Any:
    """This worker's part of the sorted values and of their indices. Each element is sent at most once."""
    edges = [0, *itertools.accumulate(lengths)]
    keys, order = _keys(x, descending).sort(stable=True)
    constant = devices.get(x.device).constant
    cuts = _cuts(comm, keys, constant(edges[1:-1], torch.int64))
    ends = constant(lengths, torch.int64)[:, None]
    counts = cuts.diff(prepend=torch.zeros_like(ends), append=ends)  # by sender and receiver
    sent, received = counts[comm.rank].tolist(), counts[:, comm.rank].tolist()
    results = []
    for mine in (x[order], order + edges[comm.rank]):
        results.append(torch.empty_like(mine))
        comm.all_to_all(results[-1].split(received), mine.split(sent))
    order = _keys(results[0], descending).argsort(stable=True)
    return [result[order] for result in results]


def _keys(x: torch.Tensor, descending: bool) -> torch.Tensor:
    """Integers in the order of `torch.sort`: NaN is greatest, and the two zeros are equal."""
    if x.is_floating_point():
        bits = (x.double() + 0.0).view(torch.int64)
        keys = torch.where(bits < 0, bits ^ _INT64.max, bits).masked_fill_(x.isnan(), _INT64.max)
    else:
        keys = x.long() ^ _INT64.min if x.dtype == torch.uint64 else x.long()
    return ~keys if descending else keys


def _cuts(comm: Any, keys: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """For each worker and each of `places`: how many of its sorted keys come before that global place."""
    found = torch.full_like(places, _INT64.min)[:, None]
    digits = torch.arange(256, device=keys.device)
    # The key at each place, a byte at a time from the top.
    for shift in range(56, -8, -8):
        trials = found + (digits << shift)
        below = torch.searchsorted(keys, trials)
        comm.all_reduce(below)
        found = trials.gather(1, (below <= places[:, None]).sum(1, keepdim=True) - 1)
    bounds = torch.stack([torch.searchsorted(keys, found[:, 0], right=right) for right in (False, True)])
    everyone = bounds.new_empty((comm.size, *bounds.shape))
    comm.all_gather(everyone.view(-1), bounds.view(-1))
    below, equal = everyone[:, 0], everyone[:, 1] - everyone[:, 0]
    # Of equal keys, those of lower ranks come first.
    wanted = places - below.sum(0) - (equal.cumsum(0) - equal)
    return below + wanted.clamp_(min=0).minimum(equal)
