"""Runs a view op: its result is a recipe, by which its pieces are made again after a write."""

from functools import partial

import torch

from onemesh.runtime.protocol.commands import Run
from onemesh.runtime.protocol.sites import user_site
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.tensors import fallback, sharded_parameters
from onemesh.tensors.dispatch import find_plan
from onemesh.tensors.planning import local_view_plan
from onemesh.tensors.signatures import take_apart
from onemesh.tensors.storage import Node, View
from onemesh.tensors.tensor import Tensor, wrap
from onemesh.tensors.transfers import move
from onemesh.tensors.unset import Unset
from onemesh.tensors.values import Value


def run_view(op: Op, args: Args, kwargs: Kwargs) -> Tensor:
    tensor, args = args[0], args[1:]
    parent = tensor._node
    view_class = parent.storage.view_class
    if (parent.value or parent.current()).spec.gathered_on_use and sharded_parameters.computing([tensor]):
        parent = sharded_parameters.gathered_view(parent)
    view = view_class(parent, partial(_make_view, op, args, kwargs))
    _make_view(op, args, kwargs, view)
    view.storage.track(view)
    return alias(tensor, view)


def _make_view(op: Op, args: Args, kwargs: Kwargs, view: View) -> None:
    parent = view.parent
    source = parent.value or parent.current()
    pool, key = source.pool, take_apart(op, (source.spec, *args), kwargs)[0]
    plan = pool.plans.find(key)
    if plan is None and (plan := local_view_plan(op, source.spec, args, kwargs)):
        pool.plans.add(key, plan)
    if plan is None or not plan.is_direct:
        plan, source = find_plan(op, (wrap(parent), *args), kwargs)[0], parent.current()
    if plan.composite is not None:
        # The view is the last of several, and takes that one's place.
        last = plan.composite(wrap(parent), *args, **kwargs)._node
        view.parent, view.recipe, view.offset = last.parent, last.recipe, last.offset
        view.value, view.moved, view.may_copy = last.value, last.moved, last.may_copy
        return
    itemsize = source.spec.dtype.itemsize
    if plan.fallback:
        fallback.report(plan.fallback)
    if type(source) is Unset:
        value: Value = Unset(plan.outputs[0], source.message)
    else:
        if plan.moves:
            source = view.moved = move(source, plan.moves[0][1])
        value, sent = Value(plan.outputs[0]), plan.sent
        assert sent is not None
        value.share_memory(source.handle)
        plan.pool.stream.emit(Run(sent.mask, sent.handle, (source.handle,), (value.handle,), (), user_site()))
    view.offset = parent.offset * itemsize // value.spec.dtype.itemsize + plan.offset
    view.may_copy, view.value = plan.may_copy, value


def alias(base: Tensor, node: Node) -> Tensor:
    """A tensor that autograd will take for a view of `base`."""
    if torch.is_inference_mode_enabled() and not base.is_inference():
        with torch.inference_mode(False):
            return wrap(node)
    return wrap(node)
