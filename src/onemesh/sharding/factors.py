"""An op's dimensions mapped to factors, as in an einsum, and the cheapest plan for them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from onemesh.layout import runs, spans
from onemesh.layout.layout import Layout, Split
from onemesh.layout.spans import Span
from onemesh.layout.strides import dense_strides
from onemesh.layout.volumes import priced_elements
from onemesh.nested import mapped
from onemesh.runtime.protocol.commands import LocalDevice
from onemesh.sharding import wrappers
from onemesh.sharding.calls import Call, Kernel, Local, Operand

# A factor for each dimension of a tensor. None marks a dimension that must be whole.
Labels = Sequence[Hashable]
Assignment = dict[Hashable, Split]


@dataclass
class Place:
    """One worker's share of a call."""

    rank: int
    spans: Mapping[Hashable, Span]  # by factor
    shapes: Sequence[tuple[int, ...] | None]  # of its results

    def start(self, label: Hashable) -> int:
        """The global index of the first local one, for an `ordered` factor."""
        return self.spans[label][0][0] if self.spans.get(label) else 0


@dataclass
class Factors:
    """A factor in an output passes through; one that an output lacks is reduced, which leaves it `Partial`.

    An operand's dimension of size 1 broadcasts. An operand that is not listed must be whole. A worker with an
    empty share of a factor does not run the op: its results are empty, or the reduction's neutral value.
    """

    inputs: Mapping[Any, Labels]  # by operand; keys that are no operands (None, numbers) are ignored
    outputs: Sequence[Labels]  # for each of `call.outputs`
    whole: Collection[Hashable] = ()
    ordered: Collection[Hashable] = ()  # each worker must hold one range of these, in rank order
    reduce: str = "sum"
    addends: Collection[object] = ()  # operands that are added after the reduction, so by one worker only
    small: bool = False  # the operands are summaries, which cost little to gather
    linear: bool = False  # pending sums pass through, where every operand has them
    indices: Collection[Operand] = ()  # operands that only choose among the others' elements: they need none
    kernel: Callable[[Place], Kernel] | None = None
    # If `kernel` depends on some factors alone: those. Where none of them is split, it is asked only once.
    placed: Collection[Hashable] | None = None
    # Whole or placed factors whose length neither the rule nor the kernel has read: see `templates.py`.
    any_length: Collection[Hashable] = ()
    probe: bool = False  # take dtypes and strides from the real op on tiny tensors, not from its meta kernel
    sizes: dict[Hashable, int] = field(default_factory=dict)
    units: Mapping[Hashable, int] = field(default_factory=dict)  # ordered factors that are cut in whole units

    def __post_init__(self) -> None:
        self.whole, self.ordered = frozenset(self.whole), frozenset(self.ordered)


def aligned(ndim: int, labels: Labels) -> list[Hashable]:
    """The last `ndim` labels, as broadcasting lines dimensions up."""
    return list(labels)[len(labels) - ndim :]


def labels_of(call: Call, factors: Factors) -> list[list[Hashable]]:
    """Each operand's factors, with None where it broadcasts. Also fills in the factors' sizes."""
    given = [factors.inputs.get(x, [None] * x.ndim) for x in call.operands]
    sizes = factors.sizes
    for operand, labels in zip(call.operands, given):
        if len(labels) != operand.ndim:
            if not factors.probe:
                call.result  # noqa: B018 - torch's own message is the better one
            raise RuntimeError(
                f"{call.op.name}'s rule has {len(labels)} dimensions for a tensor of shape {operand.shape}."
            )
        for dim, (label, size) in enumerate(zip(labels, operand.shape)):
            known = sizes.setdefault(label, size) if label is not None else size
            if known == 1:
                sizes[label] = size
            elif size not in (1, known):
                if not factors.probe:
                    call.result  # noqa: B018
                raise RuntimeError(
                    f"The size of tensor a ({known}) must match the size of tensor b ({size}) at non-singleton "
                    f"dimension {label if isinstance(label, int) else dim}, in {call.op.name}"
                )
    sizes.pop(None, None)
    return [
        [label if sizes.get(label) == size else None for label, size in zip(labels, operand.shape)]
        for operand, labels in zip(call.operands, given)
    ]


def _probed(call: Call, factors: Factors, labels: list[list[Hashable]]) -> Any:
    tensors = []
    for operand, own in zip(call.operands, labels):
        shape = [
            min(n, 2) if label is not None and label not in factors.whole else n
            for label, n in zip(own, operand.shape)
        ]
        order = sorted(range(operand.ndim), key=lambda dim: -operand.strides[dim])
        kept = [1 if stride == 0 else size for size, stride in zip(shape, operand.strides)]
        strides = dense_strides(kept, [operand.ndim - order.index(dim) for dim in range(operand.ndim)])
        tensor = torch.empty_strided(kept, strides, dtype=operand.dtype, device="cpu")
        tensors.append(tensor.fill_(1).expand(shape))
    outputs = iter(factors.outputs)

    def enlarged(leaf: object) -> object:
        own = next(outputs, ())
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if len(own) != leaf.ndim:
            raise RuntimeError(f"{call.op.name} gives {leaf.ndim} dimensions, where its rule has {len(own)}.")
        shape = [
            n if label in factors.whole else factors.sizes.get(label, n) for label, n in zip(own, leaf.shape)
        ]
        strides = dense_strides(shape, None if leaf.is_contiguous() else leaf.stride())
        return torch.empty_strided(shape, strides, dtype=leaf.dtype, device="meta")

    return mapped(call.run_on(tensors, "cpu"), enlarged)


def _between(a: Split, b: Split) -> list[Split]:
    """The split halfway between two that are shifted against each other."""
    if not (a.runs and b.runs):
        return []
    return [Split.of_runs(a.axes, runs.halfway(a.runs, b.runs), (a.skew + b.skew) // 2)]


def _substitutes(call: Call, factors: Factors, labels: list[list[Hashable]], axis: int) -> list[Hashable]:
    """Where an axis splits a dimension that must be whole: the factors that it could split instead."""
    found = []
    for operand, own in zip(call.operands, labels):
        if any(axis in split.axes and split.size > 1 for split in operand.layout.splits):
            found += [label for label in own if label is not None and label not in factors.whole]
    written = [labels[x.index] for x in call.written]
    return [f for f in dict.fromkeys(found) if factors.sizes[f] > 1 and all(f in own for own in written)]


def _assignments(
    call: Call, factors: Factors, labels: list[list[Hashable]], free: list[int]
) -> Iterator[Assignment]:
    """Every way to split the factors that starts from how some operand is split."""
    mesh = call.mesh
    seen: dict[Hashable, list[Split]] = {}
    for operand, own in zip(call.operands, labels):
        for label, split in zip(own, operand.layout.splits):
            usable = label is not None and label not in factors.whole
            if usable and split.axes and all(label in labels[x.index] for x in call.written):
                seen.setdefault(label, []).append(split)
    for axis in free:
        if not factors.small and not any(axis in split.axes for splits in seen.values() for split in splits):
            for label in _substitutes(call, factors, labels, axis):
                known = seen.setdefault(label, [Split.whole(factors.sizes[label])])[0]
                seen[label].append(known.over(mesh, tuple(sorted((*known.axes, axis)))))
    options = [
        [*(f for f, splits in seen.items() if any(axis in s.axes for s in splits)), None] for axis in free
    ]
    for choice in itertools.product(*options):
        candidates = {}
        for label in dict.fromkeys(label for label in choice if label is not None):
            axes = tuple(axis for axis, chosen in zip(free, choice) if chosen == label)
            splits = list(dict.fromkeys(split.over(mesh, axes) for split in seen[label]))
            if label in factors.ordered:
                splits = [split.ordered(mesh) for split in splits]
            if label in factors.units:
                splits = [split.in_units(factors.units[label]) for split in splits]
            candidates[label] = splits + (
                _between(*splits) if len(splits) == 2 and splits[0].skew * splits[1].skew < 0 else []
            )
        for chosen in itertools.product(*candidates.values()):
            yield dict(zip(candidates, chosen))


def _layout(
    call: Call, assignment: Assignment, labels: Labels, shape: Sequence[int], partial: Sequence[int], op: str
) -> Layout:
    splits = tuple([assignment.get(label) or Split.whole(size) for label, size in zip(labels, shape)])
    return Layout(call.mesh, splits, tuple(partial), op if partial else "sum")


def as_it_lies(call: Call, factors: Factors, labels: list[list[Hashable]]) -> Assignment | None:
    """The operands' own splits, if they agree. Any other choice would send something between workers."""
    assignment: Assignment = {}
    for operand, own in zip(call.operands, labels):
        for label, split in zip(own, operand.layout.splits):
            if not split.extremes[0]:
                return None
            if split.axes:
                unfit = label is None or label in factors.whole or label in factors.units or split.skew
                if unfit or assignment.setdefault(label, split) is not split:
                    return None
    axes = [axis for split in assignment.values() for axis in split.axes]
    ordered = all(assignment[label].in_order for label in factors.ordered if label in assignment)
    # Written operands are split in every way that the others are.
    written = all(x.layout.split_axes == tuple(sorted(axes)) for x in call.written)
    return assignment if ordered and written and len(set(axes)) == len(axes) else None


def _cheapest(call: Call, factors: Factors, labels: list[list[Hashable]], free: list[int]) -> Assignment:
    if (agreed := as_it_lies(call, factors, labels)) is not None:
        return agreed
    best: tuple[tuple[float, ...], Assignment] | None = None
    for assignment in _assignments(call, factors, labels, free):
        moved = 0.0
        for operand, own in zip(call.operands, labels):
            if not operand.is_plain:
                target = _layout(call, assignment, own, operand.shape, (), "sum")
                count = priced_elements(operand.layout, target, call.prices)
                if operand in call.written and not operand.layout.has_boxes_of(target):
                    count += priced_elements(target, operand.layout, call.prices) + 1
                moved += count * operand.dtype.itemsize
        work = math.prod(s.extremes[1] / max(s.size, 1) for s in assignment.values())
        skew = sum(abs(split.skew) for split in assignment.values())
        axes = sum(len(split.axes) for split in assignment.values())
        cost = (moved, skew, work, -axes)
        if best is None or cost < best[0]:
            best = cost, assignment
    assert best is not None
    return best[1]


def solve(call: Call, factors: Factors) -> Local:
    """The plan whose moves cost least; among equals, the one that spreads the work best."""
    mesh, labels = call.mesh, labels_of(call, factors)
    if factors.probe:
        # A GPU has kernels for dtypes that the CPU lacks. For those the meta kernel has to do.
        with contextlib.suppress(*[] if call.device.is_host else [NotImplementedError]):
            call.result = _probed(call, factors, labels)
    layouts = [operand.layout for operand in call.operands if operand not in factors.indices]
    passing = [
        axis
        for axis in range(mesh.ndim)
        if factors.linear and all(axis in layout.partial and layout.op == "sum" for layout in layouts)
    ]
    assignment = _cheapest(call, factors, labels, [axis for axis in range(mesh.ndim) if axis not in passing])
    inputs = [
        _layout(call, assignment, own, x.shape, () if x in factors.indices else passing, "sum")
        for x, own in zip(call.operands, labels)
    ]
    outputs: list[Layout | None] = []
    reduced: set[Hashable] = set()
    results = call.outputs
    for result, own in itertools.zip_longest(results, factors.outputs[: len(results)]):
        if not isinstance(result, torch.Tensor):
            outputs.append(None)
            continue
        if (
            own is None
            or len(own) != result.ndim
            or any(label in assignment and factors.sizes[label] != n for label, n in zip(own, result.shape))
        ):
            raise RuntimeError(
                f"{call.op.name} gives shape {tuple(result.shape)}, which its rule {own} does not fit."
            )
        gone = [label for label in assignment if label not in own and result.numel()]
        reduced.update(gone)
        axes = sorted([*passing, *(axis for label in gone for axis in assignment[label].axes)])
        outputs.append(_layout(call, assignment, own, result.shape, axes, factors.reduce))

    addends = [x for x in factors.addends if isinstance(x, Operand)]

    def kernel(rank: int) -> Kernel:
        shares = {label: spans.between(0, size) for label, size in factors.sizes.items()}
        shares.update({label: split.span(mesh, rank) for label, split in assignment.items()})
        shapes = [layout.local_shape(rank) if layout else None for layout in outputs]
        if any(not shares[label] and factors.sizes[label] for label in assignment):
            dtypes = [getattr(result, "dtype", None) for result in call.outputs]
            return Kernel(wrappers.neutral, shapes, dtypes, factors.reduce, LocalDevice())
        local = factors.kernel(Place(rank, shares, shapes)) if factors.kernel else call.kernel()
        if addends and any(shares[label] and shares[label][0][0] for label in reduced):
            places = [
                place for place, argument in enumerate(local.args) if any(argument is x for x in addends)
            ]
            return Kernel(wrappers.with_zeros, local.function, places, *local.args, **local.kwargs)
        return local

    placed = factors.kernel and (factors.placed is None or not assignment.keys().isdisjoint(factors.placed))
    if placed or (addends and reduced) or any(not split.extremes[0] for split in assignment.values()):
        return Local(inputs, outputs, kernel, small=factors.small)
    return Local(inputs, outputs, kernel(0) if factors.kernel else None, small=factors.small)
