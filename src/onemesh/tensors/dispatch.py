"""Runs an op on our tensors: look up its plan, bring the operands into place, and queue one command."""

from typing import Any

import torch

from onemesh.controller.sites import user_site
from onemesh.layout.layout import Layout
from onemesh.layout.strides import fresh_strides, same_strides
from onemesh.protocol.commands import RUN
from onemesh.protocol.nested import leaves, mapped
from onemesh.tensors import fallback, loans, pieces, writes
from onemesh.tensors.fallback import run_here
from onemesh.tensors.ops import Op
from onemesh.tensors.planning import Plan, assembled, make_plan
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.settings import share_settings
from onemesh.tensors.signatures import NeedsController, call_of, scan
from onemesh.tensors.storage import Storage, settle
from onemesh.tensors.tensor import Tensor, keep_gradient_plain, wrap
from onemesh.tensors.transfers import move, move_all, upload
from onemesh.tensors.values import Handle, Value, remember, spec_of
from onemesh.worker.kernels import learning


def find_plan(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any], scalars: list[Any]
) -> Plan:
    """The plan for a call, with every reduction that it needs carried out. Fills `tensors` and `scalars`."""
    while True:
        key: list[Any] = [op, dtype := torch.get_default_dtype()]
        scan(enumerate(args), op.scalars, key, tensors, scalars)
        if kwargs:
            key += kwargs
            scan(kwargs.items(), op.scalars, key, tensors, scalars)
        if op.is_random:
            scalars.append(0)
        for tensor in tensors:
            if type(tensor) is Tensor:
                pool = tensor._node.value.pool  # type: ignore[union-attr]
                break
        if op.reads_settings or dtype is not pool.torch_settings[0]:
            share_settings(pool)
        plan = pool.plans.get(frozen := tuple(key))
        if plan is None:
            call = call_of(op, args, kwargs, tensors, scalars)
            plan = remember(pool, frozen, loans.fork(call) or make_plan(call, pool))
        if type(plan) is loans.Fork:
            if plan.borrows(tensors):
                args, kwargs = mapped((args, kwargs), borrowed)
                tensors.clear()
                scalars.clear()
                continue
            plan.stay = plan.stay or make_plan(plan.call, pool)
            plan = plan.stay
        if plan.settles:
            settle(
                [tensors[index]._node for index, _ in plan.settles], [target for _, target in plan.settles]
            )
        elif not (
            plan.writes and writes.prepare([getattr(tensors[index], "_node", None) for index in plan.writes])
        ):
            return plan
        tensors.clear()
        scalars.clear()


def borrowed(leaf: Any) -> Any:
    lent = type(leaf) is Tensor and leaf._node.value.spec.lent  # type: ignore[union-attr]
    return wrap(loans.borrow(leaf._node)) if lent else leaf


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if loans.overdue:
        loans.call_in()
    tensors: list[Any] = []
    scalars: list[Any] = []
    try:
        plan = find_plan(op, args, kwargs, tensors, scalars)
    except NeedsController:
        return run_here(op, args, kwargs)
    if plan.composite is not None:
        return _compose(plan, args, kwargs, tensors)
    if op.is_random:
        scalars[-1] = draw_key(
            next((a for a in leaves(args, kwargs) if isinstance(a, torch.Generator)), None)
        )
    program = plan.program
    if plan.plain and program is not None:
        value = Value(plan.outputs[0])
        inputs = [tensor._node.value.handle for tensor in tensors]
        plan.pool.stream.emit(
            (program.mask, RUN, program.handle, inputs, (value.handle,), scalars, user_site())
        )
        return wrap(Storage(value))
    if any(type(tensors[index]) is not Tensor for index in plan.writes):
        return run_here(op, args, kwargs)
    spoilt = writes.overlapping(tensors[plan.writes[0]], tensors, op) if len(plan.writes) == 1 else ()
    held = _in_place(plan, tensors)
    for index in spoilt:
        if held[index] is (value := tensors[index]._node.value):
            held[index] = move(value, value.spec.layout)
    if program is None:
        result = _learn(plan, held, scalars)
    else:
        values = [Value(spec) for spec in plan.outputs]
        inputs, outputs = [h.handle for h in held], [value.handle for value in values]
        plan.pool.stream.emit((program.mask, RUN, program.handle, inputs, outputs, scalars, user_site()))
        result = assembled(plan, [wrap(Storage(value)) for value in values], tensors)
    if plan.writes:
        nodes = [tensors[index]._node for index in plan.writes]
        for index, node in zip(plan.writes, nodes):
            if held[index] is not node.value:
                writes.overwrite(node.value, held[index])  # type: ignore[arg-type]
        writes.finish(nodes)
    return result


def _in_place(plan: Plan, tensors: list[Any]) -> list[Handle]:
    """Each operand's pieces as the plan wants them."""
    if plan.fallback:
        fallback.report(plan.fallback)
    held = [tensor._node.value if type(tensor) is Tensor else None for tensor in tensors]
    if plan.moves:
        moved = move_all([held[index] for index, _ in plan.moves], [target for _, target in plan.moves])  # type: ignore[misc]
        for (index, _), value in zip(plan.moves, moved):
            held[index] = value
    sent: dict[Any, Handle] = {}
    for index, spec, target in plan.uploads:
        if (tensor := tensors[index]).requires_grad:
            keep_gradient_plain(tensor)
        # A fused optimizer has a count of steps for each parameter, and they are all the same.
        key = (spec, target, repr(tensor.item())) if not tensor.ndim else index
        held[index] = sent[key] = sent.get(key) or upload(tensor, spec, target)  # type: ignore[call-overload]
    return held  # type: ignore[return-value]


def _learn(plan: Plan, held: list[Handle], scalars: list[Any]) -> Any:
    mesh = plan.call.mesh
    kept, replies = pieces.learn(learning.learn, mesh, plan.learned, scalars, *held, name=plan.call.op.name)
    outline, descriptions = replies[0]
    dense = [description for description in descriptions if len(description) == 3]
    specs = [
        spec_of(plan.pool, Layout.replicated(mesh, s), dtype, fresh_strides(s, strides))
        for s, strides, dtype in dense
    ]
    tensors = iter(pieces.adopt(kept, specs))
    results = (next(tensors) if len(description) == 3 else description[0] for description in descriptions)
    return mapped(outline, lambda _: next(results))


def _compose(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> Any:
    assert plan.composite is not None
    op = plan.call.op
    for tensor in tensors:
        if type(tensor) is not Tensor and tensor.requires_grad:
            keep_gradient_plain(tensor)
    defaults = [op.defaults[name] for name in op.names[len(args) : op.positional]]
    result = plan.composite(*args, *defaults, **kwargs)
    if plan.result is None:
        return result
    taken = {tensor._node.storage for tensor in tensors if type(tensor) is Tensor}
    pairs = zip(leaves(result), leaves(plan.result))
    fresh = [_like(tensor, meta, taken, op) for tensor, meta in pairs if isinstance(meta, torch.Tensor)]
    return assembled(plan, fresh, tensors)


def _like(tensor: Any, meta: torch.Tensor, taken: set[Storage], op: Op) -> Any:
    """A composite's result as the op's own would be: a storage of its own, of this dtype and these strides."""
    if tensor is None:
        return None
    if tensor.shape != meta.shape:
        raise RuntimeError(
            f"The rule of {op.name} gives shape {tuple(tensor.shape)}, not {tuple(meta.shape)}."
        )
    if type(tensor) is not Tensor:
        return tensor
    strides = fresh_strides(meta.shape, meta.stride())
    same = same_strides(meta.shape, strides, tensor.stride())
    if not same or tensor.dtype != meta.dtype or tensor._node.offset or tensor._node.storage in taken:
        tensor = tensor.new_empty_strided(meta.shape, strides, dtype=meta.dtype).copy_(tensor)
    taken.add(tensor._node.storage)
    return tensor
