"""`__torch_dispatch__`: where torch hands over each op on our tensors.

Each op is sorted once into the treatment that it gets. For most, that is `run` in `tensors/dispatch.py`.
"""

from functools import partial

import torch

from onemesh.errors import WorkerLost
from onemesh.nested import leaves
from onemesh.ops import custom, forms
from onemesh.ops.creation.healing import healing
from onemesh.ops.creation.unset import allowing_unset
from onemesh.ops.elementwise.casts import casting_pieces
from onemesh.ops.elementwise.pointwise import pointwise
from onemesh.ops.reductions.choices import fetching_choice
from onemesh.ops.shape.points import at_points
from onemesh.sharding.op_table import (
    COMPOSITES,
    RULES,
    Args,
    Kwargs,
    Op,
    Treatment,
    base_name,
    describe,
    sibling,
)
from onemesh.tensors import rescue
from onemesh.tensors.dispatch import run
from onemesh.tensors.fallback import run_on_controller
from onemesh.tensors.storage import lock
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.viewing import run_view
from onemesh.torch_compat import internals
from onemesh.torch_compat.internals import OpOverload

# By the op's id: its own hash is written in Python.
treatments: dict[int, Treatment] = {}
# Each wraps the treatment of the few ops that it concerns, and costs the others nothing. The last is the outermost.
_EXTENSIONS = (casting_pieces, fetching_choice, at_points, healing, allowing_unset)


def _has_rule(func: OpOverload) -> bool:
    return func in RULES or torch.Tag.pointwise in func.tags


def _treatment(op: Op) -> Treatment:
    func, name = op.func, base_name(op.func)
    handler = op.handler
    if handler is None and op.rule is None:
        functional = sibling(func, name.removesuffix("_"))
        if torch.Tag.inplace_view in op.tags and functional is not None:
            handler = partial(forms.in_place_view, functional)
        elif op.outs and functional is not None:
            handler = partial(forms.out_form, functional)
        elif internals.is_composite(func):
            # Such ops arrive whole under `inference_mode`, and from our own composites.
            return lambda args, kwargs: internals.decompose(func, *args, **kwargs)
        elif torch.Tag.pointwise in op.tags and not op.outs:
            op.rule = pointwise
        elif name.endswith("_") and functional is not None and _has_rule(functional) and not op.is_random:
            if torch.Tag.pointwise in functional.tags or RULES.get(functional) is pointwise:
                op.rule, op.scalars = pointwise, describe(functional).scalars
            else:
                handler = partial(forms.in_place_form, functional)
        elif torch.Tag.view_copy in op.tags and (view := sibling(func, name.removesuffix("_copy"))):
            handler = partial(forms.copy_form, view)
    if handler is not None:
        return lambda args, kwargs: handler(op, *args, **kwargs)
    if op.function is None or (op.outs and op.rule is None):
        return partial(run_on_controller, op)
    if isinstance(op.function, bytes) and not op.is_view and func not in COMPOSITES:
        return custom.treatment_of(op)
    way = run_view if op.is_view else run
    return lambda args, kwargs: way(op, args, kwargs)  # Python calls a `partial` more slowly.


def _dispatch(
    cls: type, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
) -> object:
    treatment = treatments.get(id(func))
    if treatment is None:
        treatment = _treatment(op := describe(func))
        for extend in _EXTENSIONS:
            treatment = extend(op, treatment)
        treatments[id(func)] = treatment
    with lock:
        try:
            return treatment(args, kwargs or {})
        except WorkerLost:
            # Any other write may have been made in part.
            again = torch.Tag.pointwise in func.tags or not internals.schema(func).is_mutable
            if not (
                again
                and rescue.onto_survivors(
                    x._node.storage for x in leaves(args, kwargs) if isinstance(x, Tensor)
                )
            ):
                raise
    return _dispatch(cls, func, types, args, kwargs)


def _shares_type(usual: object, a: torch.Tensor, b: torch.Tensor) -> bool:
    """`plain.data = ours` would leave a plain tensor with no memory, and crash at its next use.

    The other way round is an upload. If it were refused, `model.to` would make new parameters behind the optimizer.
    """
    return isinstance(a, Tensor) and b.layout == torch.strided and not (b.is_meta or b.is_quantized)


internals.catch_whole("_has_compatible_shallow_copy_type", _shares_type)
Tensor.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
