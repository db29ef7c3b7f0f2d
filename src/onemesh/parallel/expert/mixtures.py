"""Finds a model's experts by its structure. A wrong guess costs moves, never the answer.

A *router* is a matrix with a row for each expert. Experts are *stacked* in parameters that have one matrix for each,
or they are a *list* of like modules, with a router beside it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from onemesh.layout import spans
from onemesh.parallel.tensor.plan import Cut


class Stacked(NamedTuple):
    matrices: list[nn.Parameter]
    vectors: list[nn.Parameter]  # a row for each expert, such as biases
    width: int | None  # of a token, if a router tells


class Listed(NamedTuple):
    mixture: nn.Module  # which holds the router and the list
    experts: list[nn.Module]


def stacked_experts(model: nn.Module) -> Iterator[Stacked]:
    for module, parent in _with_parents(model):
        own = list(module.parameters(recurse=False))
        matrices = [p for p in own if p.ndim == 3 and min(p.shape) > 1]
        if not matrices or hasattr(module, "kernel_size") or len({len(p) for p in matrices}) > 1:
            continue
        count, features = len(matrices[0]), {size for p in matrices for size in p.shape[1:]}
        rows = [p for p in own if p.ndim == 2 and len(p) == count and p.shape[1] in features]
        others = [p for p in parent.parameters() if not any(p is x for x in own)]
        # A router of the module's own comes first, and biases follow their matrices.
        router = _router([*others, *rows], count, features)
        if router is not None or len(matrices) > 1:
            vectors = [p for p in rows if p is not router]
            yield Stacked(matrices, vectors, None if router is None else router.numel() // count)


def listed_experts(module: nn.Module) -> list[Listed]:
    """A list that holds a mixture is one of layers."""
    found = []
    for child in module.children():
        found += (inner := listed_experts(child))
        experts = list(child.children()) if isinstance(child, nn.ModuleList | nn.ModuleDict) else []
        kinds = {(type(expert), *(p.shape for p in expert.parameters())) for expert in experts}
        if inner or len(experts) < 2 or len(kinds) > 1 or any(stacked_experts(child)):
            continue
        inside = set(map(id, child.parameters()))
        features = {size for p in experts[0].parameters() if p.ndim > 1 for size in p.shape}
        others = [p for p in module.parameters() if id(p) not in inside]
        if _router(others, len(experts), features) is not None:
            found.append(Listed(module, experts))
    return found


def _with_parents(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    yield model, model
    for parent in model.modules():
        yield from ((child, parent) for child in parent.children())


def _router(parameters: list[nn.Parameter], count: int, features: set[int]) -> torch.Tensor | None:
    fitting = (p for p in parameters if p.ndim == 2 and count in p.shape and p.numel() // count in features)
    return next(fitting, None)


def cuts_of(experts: Stacked, count: int) -> dict[int, Cut]:
    """How `count` workers of `tp` share the features inside the experts, by the parameter's `id`."""
    shapes = [tuple(p.shape[1:]) for p in experts.matrices]
    common = set.intersection(*map(set, shapes))
    width = experts.width if experts.width in common else min(common, default=None)
    if width is None or len(shapes) < 2:
        return {}
    inside = [shape[shape[0] == width] for shape in shapes]
    least = min(inside)
    # The matrix that joins the features is one of the narrowest. Some models have a gate after it.
    is_narrow = [place for place, size in enumerate(inside) if size == least]
    turned = [place for place in is_narrow if shapes.count(shapes[place]) == 1]
    joining = (turned or is_narrow)[-1]
    # A square one lies as the others do: with its outputs first, as in `nn.Linear`, or last.
    known = [
        (shape[0] == width) == (place == joining) for place, shape in enumerate(shapes) if len({*shape}) > 1
    ]
    outputs_first = all(known)
    cuts = {}
    for place, (matrix, size) in enumerate(zip(experts.matrices, inside)):
        dim = 1 if outputs_first != (place == joining) else 2
        dim = dim if size == width else matrix.shape.index(size, 1)
        # A gate may be fused with the features that it scales.
        sections = (
            [(start, start + least) for start in range(0, size, least)] if size % least == 0 else [(0, size)]
        )
        shares = [spans.balanced(spans.between(*section), count) for section in sections]
        cuts[id(matrix)] = cut = Cut(dim, tuple(map(spans.union, zip(*shares))))
        if size != width:
            cuts |= {id(p): cut._replace(dim=1) for p in experts.vectors if p.shape[1] == size}
    return cuts
