"""Finds how a module cuts up a projection's output: into queries, keys and values, and those into heads.

A copy of the module runs on the meta device, as far as it gets with a made-up input, and we watch the views.
"""

import contextlib
import copy
import inspect
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from onemesh.nested import leaves
from onemesh.parallel.structure import Projection
from onemesh.torch_compat import internals

_TOKENS = 2


class Section(NamedTuple):
    """Output features that are used together. They may be split only between `heads`; 0 is for no heads."""

    start: int
    stop: int
    heads: int


def sections_of(projections: Sequence[Projection]) -> list[list[Section]]:
    """For projections with one parent."""
    first = projections[0]
    if isinstance(first.module, nn.MultiheadAttention):
        width = first.inputs
        return [[Section(i * width, (i + 1) * width, first.module.num_heads) for i in range(3)]]
    views = _views(first.parent, projections)
    return [_sections(projection.outputs, seen) for projection, seen in zip(projections, views)]


def _views(parent: nn.Module, projections: Sequence[Projection]) -> list[list[torch.Tensor]]:
    views: list[list[torch.Tensor]] = [[] for _ in projections]
    owners: dict[int, list[torch.Tensor]] = {}

    def note(seen: list[torch.Tensor], tensor: torch.Tensor) -> None:
        seen.append(tensor)
        owners[id(tensor)] = seen

    def watch(func: internals.OpOverload, args: Sequence[object], result: object) -> None:
        if args and id(args[0]) in owners and func.is_view:
            for tensor in leaves(result):
                note(owners[id(args[0])], tensor)

    # The made-up call may fail anywhere. What was seen until then is all that is needed.
    quiet = warnings.catch_warnings(action="ignore")
    # A checkpoint round the user's call must not count what this one saves.
    unsaved = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    with contextlib.suppress(Exception), quiet, torch.no_grad(), unsaved, torch.random.fork_rng([]):
        # A weight that a hook computes is a plain attribute, which `deepcopy` would refuse.
        computed = (x for module in parent.modules() for x in vars(module).values() if torch.is_tensor(x))
        tensors = itertools.chain(parent.parameters(), parent.buffers(), computed)
        memo: dict[int, Any] = {id(tensor): _on_meta(tensor) for tensor in tensors}
        clone = copy.deepcopy(parent, memo)
        for module in clone.modules():
            internals.drop_forward_hooks(module)
        for projection, seen in zip(projections, views):
            memo[id(projection.module)].register_forward_hook(lambda _, __, out, seen=seen: note(seen, out))
        x = torch.empty(1, _TOKENS, projections[0].inputs, dtype=projections[0].weight.dtype, device="meta")
        parameters = inspect.signature(clone.forward).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        with torch.device("meta"), internals.watching(watch):
            clone.forward(*[x] * max(1, len(required)))
    return views


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta


def _sections(width: int, views: Sequence[torch.Tensor]) -> list[Section]:
    runs: dict[tuple[int, int], int] = {(0, width): 0}
    for view in views:
        # The dimensions that run along features, outermost first.
        dims = sorted(
            ((step, n) for n, step in zip(view.shape, view.stride()) if n > 1 and 0 < step < width),
            reverse=True,
        )
        start, size = int(view.storage_offset()) % width, 1
        for step, n in reversed(dims):
            size = size * n if step == size else 0
        if dims and size and start + size <= width:
            heads = dims[0][1] if len(dims) > 1 else 0
            runs[start, start + size] = runs.get((start, start + size)) or heads
    edges = sorted({edge for run in runs for edge in run})
    ranges = list(itertools.pairwise(edges))
    several = len(ranges) > 1 and all(bounds in runs for bounds in ranges)
    cut = several and _no_heads_across(runs, width, len(ranges))
    return [Section(*bounds, runs[bounds]) for bounds in (ranges if cut else [(0, width)])]


def _no_heads_across(runs: dict[tuple[int, int], int], width: int, count: int) -> bool:
    """`view(3, heads, size)` and then `unbind` makes sections. Picking out single heads does not."""
    return not runs[0, width] or (runs[0, width] == count and all(runs.values()))
