"""Runs an op on our tensors. `run` is the whole way, and the functions below it are its steps, in order:

1. `find_plan` looks the plan up by the operands' layouts. On a miss, `planning.plan_for` makes one.
2. `_bring` moves and uploads the operands that are not where the plan wants them.
3. `_queue` puts one command on the stream, and makes the result's tensors without waiting for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.strides import fresh_strides, same_strides
from onemesh.native._lib import handles_of
from onemesh.nested import leaves, mapped
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import Run
from onemesh.runtime.protocol.sites import user_site
from onemesh.sharding.calls import Operand
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.tensors import fallback, repeated, sharded_parameters, spmd, writes
from onemesh.tensors.data_dependent import Dense, run_and_describe
from onemesh.tensors.fallback import run_on_controller
from onemesh.tensors.planning import Plan, assembled, plan_for
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.settings import share_settings
from onemesh.tensors.sharded_parameters import computing
from onemesh.tensors.signatures import NeedsController, call_of, specs_of, take_apart
from onemesh.tensors.storage import Storage, reduce_pending
from onemesh.tensors.tensor import Tensor, keep_gradient_plain, uploaded, wrap
from onemesh.tensors.transfers import move, move_all, upload
from onemesh.tensors.values import Handle, Spec, Value, spec_of


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if sharded_parameters.pending_release:
        sharded_parameters.release_pending()
    try:
        key, tensors, scalars, pool = take_apart(op, args, kwargs)
        # Most ops end in this branch, where the steps below are written out for one result and no move.
        if (plan := pool.plans.find(key)) is not None and plan.is_simple:
            if op.reads_settings or key[1] is not pool.torch_settings[0]:
                share_settings(pool)
            sent, value = plan.sent, Value(plan.outputs[0])
            pool.stream.emit(
                Run(sent.mask, sent.handle, handles_of(tensors), (value.handle,), scalars, user_site())
            )
            return wrap(Storage(value))
        plan, tensors, scalars = _prepared(op, args, kwargs, key, tensors, scalars, pool, plan)
    except NeedsController:
        return run_on_controller(op, args, kwargs)
    if op.is_random and plan.composite is None:
        generator = next((a for a in leaves(args, kwargs) if isinstance(a, torch.Generator)), None)
        scalars = (*scalars, draw_key(generator))
    in_place = plan.is_direct and plan.writes and not plan.outputs
    if in_place and (sent := plan.sent) and (written := writes.plain_storages(tensors, plan.writes)):
        command = Run(sent.mask, sent.handle, handles_of(tensors), (), scalars, user_site())
        held = [tensor._node.value for tensor in tensors]  # A view's pieces must not be freed before it.
        for storage in written:
            storage.drop_views()
        plan.pool.stream.emit(command)
        del held
        result = plan.result
        return tensors[result.index] if type(result) is Operand else assembled(plan, (), tensors)
    if plan.composite is not None:
        return _compose(plan, args, kwargs, tensors)
    if plan.uploads and any(not isinstance(tensors[index], Tensor) for index in plan.writes):
        return run_on_controller(op, args, kwargs)
    if plan.whole_product and (layout := repeated.batch_layout(plan.whole_product, op.name, tensors)):
        return run(op, _with_rows_split(args, plan.whole_product.left, layout, plan.pool), kwargs)
    operands = [tensor._node.value for tensor in tensors] if plan.is_simple else _bring(plan, tensors)
    if not plan.writes:
        return _queue(plan, operands, tensors, scalars)
    with writes.writing([tensors[index]._node for index in plan.writes]):
        result = _queue(plan, operands, tensors, scalars)
        _write_back(plan, operands, tensors)
    return result


def find_plan(op: Op, args: Args, kwargs: Kwargs) -> tuple[Plan, list[Any], tuple[object, ...]]:
    """The call's plan, its tensors, and its scalars that change no plan."""
    key, tensors, scalars, pool = take_apart(op, args, kwargs)
    return _prepared(op, args, kwargs, key, tensors, scalars, pool, pool.plans.find(key))


def _prepared(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    key: tuple[object, ...],
    tensors: list[Any],
    scalars: tuple[object, ...],
    pool: Pool,
    plan: Any,
) -> tuple[Plan, list[Any], tuple[object, ...]]:
    """`find_plan`, given what the cache has for the key.

    Gathering a parameter, reducing a pending sum and preparing a write all change layouts, so after each of them
    the call is looked up again.
    """
    # Of torch's settings, only the default dtype bears on every op. It is in the key, and first among those sent.
    if op.reads_settings or key[1] is not pool.torch_settings[0]:
        share_settings(pool)
    if plan is None:
        specs = specs_of(tensors)
        plan = _gather_choice(op, args, kwargs, specs, scalars) or plan_for(
            op, args, kwargs, key, specs, scalars, pool
        )
        pool.plans.add(key, plan)
    if type(plan) is _GatherChoice:
        if not plan.like_an_update or computing(tensors):
            return find_plan(op, mapped(args, gathered), mapped(kwargs, gathered))
        if plan.sharded_plan is None:
            plan.sharded_plan = plan_for(op, args, kwargs, key, specs_of(tensors), scalars, pool)
        plan = plan.sharded_plan
    if plan.reductions:
        places, targets = zip(*plan.reductions)
        reduce_pending([tensors[place]._node for place in places], targets)
        return find_plan(op, args, kwargs)
    if plan.writes and writes.prepare([getattr(tensors[place], "_node", None) for place in plan.writes]):
        return find_plan(op, args, kwargs)
    return plan, tensors, scalars


def gathered(leaf: object) -> Any:
    """A sharded parameter's gathered view, or any other argument as it is."""
    if isinstance(leaf, Tensor) and leaf._node.current().spec.gathered_on_use:
        return wrap(sharded_parameters.gathered_view(leaf._node))
    return leaf


def _with_rows_split(args: Args, place: int, layout: Layout, pool: Pool) -> Args:
    rows: Any = args[place]
    if isinstance(rows, Tensor):
        split = wrap(Storage(move(rows._node.current(), layout)))
    else:
        if rows.requires_grad:
            keep_gradient_plain(rows)
        split = uploaded(rows, pool, layout)
    return (*args[:place], split, *args[place + 1 :])


def _bring(plan: Plan, tensors: list[Any]) -> list[Handle]:
    """Each operand's pieces as the plan wants them."""
    one_write = len(plan.writes) == 1
    overlapped = writes.overlapping(tensors[plan.writes[0]], tensors, plan.op) if one_write else ()
    if plan.fallback:
        fallback.report(plan.fallback)
    operands = [tensor._node.value if isinstance(tensor, Tensor) else None for tensor in tensors]
    if plan.moves:
        moved = move_all([operands[index] for index, _ in plan.moves], [target for _, target in plan.moves])  # type: ignore[misc]
        for (index, _), value in zip(plan.moves, moved):
            operands[index] = value
    sent: dict[object, Handle] = {}
    for index, spec, target in plan.uploads:
        if (tensor := tensors[index]).requires_grad:
            keep_gradient_plain(tensor)
        repeated.note_upload(tensor)
        # A fused optimizer has a count of steps for each parameter, and they are all the same.
        key = (spec, target, repr(tensor.item())) if not tensor.ndim else index
        operands[index] = sent[key] = sent.get(key) or upload(tensor, spec, target)  # type: ignore[call-overload]
    for index in overlapped:
        stored = tensors[index]._node.value
        if operands[index] is stored and stored is not None:
            operands[index] = move(stored, stored.spec.layout)
    return operands  # type: ignore[return-value]


def _queue(
    plan: Plan, operands: list[Handle], tensors: list[torch.Tensor], scalars: Sequence[object]
) -> object:
    if (sent := plan.sent) is None:
        return _wait_for_shapes(plan, operands, scalars)
    values = [Value(spec) for spec in plan.outputs]
    inputs, outputs = [h.handle for h in operands], [value.handle for value in values]
    plan.pool.stream.emit(Run(sent.mask, sent.handle, inputs, outputs, scalars, user_site()))
    if plan.is_simple:
        return wrap(Storage(values[0]))
    return assembled(plan, [wrap(Storage(value)) for value in values], tensors)


def _write_back(plan: Plan, operands: list[Handle], tensors: list[Any]) -> None:
    """An operand that had to move was written in its copy, and a view's write must reach its storage."""
    nodes = [tensors[index]._node for index in plan.writes]
    for index, node in zip(plan.writes, nodes):
        if operands[index] is not node.value:
            writes.overwrite(node.value, operands[index])  # type: ignore[arg-type]
    writes.finish(nodes)


def _wait_for_shapes(plan: Plan, operands: list[Handle], scalars: Sequence[object]) -> object:
    """For an op whose results' shapes depend on the data, so that the workers must report them."""
    mesh = plan.mesh
    kept, replies = spmd.keep_and_collect(
        run_and_describe, mesh, plan.data_dependent, scalars, *operands, name=plan.op.name
    )
    outline, descriptions = replies[0]
    dense = [description for description in descriptions if isinstance(description, Dense)]
    specs = [
        spec_of(plan.pool, Layout.replicated(mesh, s), dtype, fresh_strides(s, strides))
        for s, strides, dtype in dense
    ]
    tensors = iter(spmd.adopt(kept, specs))
    results = (
        next(tensors) if isinstance(description, Dense) else description for description in descriptions
    )
    return mapped(outline, lambda _: next(results))


def _compose(plan: Plan, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> object:
    """For an op whose rule is written in other ops, each of which goes through `run`."""
    assert plan.composite is not None
    op = plan.op
    for tensor in tensors:
        if not isinstance(tensor, Tensor) and tensor.requires_grad:
            keep_gradient_plain(tensor)
    defaults = [op.defaults[name] for name in op.names[len(args) : op.positional]]
    result = plan.composite(*args, *defaults, **kwargs)
    if plan.result is None:
        return result
    taken = {tensor._node.storage for tensor in tensors if isinstance(tensor, Tensor)}
    pairs = zip(leaves(result), leaves(plan.result))
    fresh = [_like(tensor, meta, taken, op) for tensor, meta in pairs if isinstance(meta, torch.Tensor)]
    return assembled(plan, fresh, tensors)


def _like(
    tensor: torch.Tensor | None, meta: torch.Tensor, taken: set[Storage], op: Op
) -> torch.Tensor | None:
    """A composite's result as the op's own would be: a storage of its own, of this dtype and these strides."""
    if tensor is None:
        return None
    if tensor.shape != meta.shape:
        raise RuntimeError(
            f"The rule of {op.name} gives shape {tuple(tensor.shape)}, not {tuple(meta.shape)}."
        )
    if not isinstance(tensor, Tensor):
        return tensor
    strides = fresh_strides(meta.shape, meta.stride())
    same = same_strides(meta.shape, strides, tensor.stride())
    if not same or tensor.dtype != meta.dtype or tensor._node.offset or tensor._node.storage in taken:
        return tensor.new_empty_strided(meta.shape, strides, dtype=meta.dtype).copy_(tensor)
    taken.add(tensor._node.storage)
    return tensor


@dataclass
class _GatherChoice:
    """Stands in the plan cache for a call with sharded parameters, which needs them gathered or as stored."""

    like_an_update: bool  # all operands but scalars have one shape, as in an optimizer's step
    sharded_plan: Plan | None = None  # for the stored pieces
    is_simple = False


def _gather_choice(
    op: Op, args: Args, kwargs: Kwargs, specs: Sequence[Spec | None], scalars: Sequence[object]
) -> _GatherChoice | None:
    if op.is_view or not any(spec and spec.gathered_on_use for spec in specs):
        return None
    if op.name.startswith("aten._foreach") or (
        op.writes and call_of(op, args, kwargs, specs, scalars).written
    ):
        return None
    shapes = {x.shape for x in leaves(args, kwargs) if isinstance(x, torch.Tensor) and x.ndim}
    return _GatherChoice(len(shapes) == 1)
