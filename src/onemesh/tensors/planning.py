"""From a call to a plan: ask the op's rule, and send the plan to the workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from onemesh.layout.layout import Layout, Region
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.strides import dense_strides, fresh_strides
from onemesh.layout.volumes import missing_elements
from onemesh.nested import mapped
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import Input, LocalDevice, Step
from onemesh.runtime.protocol.functions import wire_form
from onemesh.runtime.protocol.plans import LocalCall, Outline, ResultShape
from onemesh.sharding import wrappers
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, solve
from onemesh.sharding.op_table import UNTRUSTED_META, Args, Kwargs, Op
from onemesh.sharding.templates import Resized, Template, template_of
from onemesh.tensors.fallback import Fallback, gathering
from onemesh.tensors.repeated import WholeProduct, is_repeated, whole_product
from onemesh.tensors.signatures import Plain, call_of
from onemesh.tensors.values import SentSteps, Spec, spec_of
from onemesh.torch_compat import internals

_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
_RESULT_SHAPE = ResultShape()
_MOST_OPERANDS = 32  # of a call that may have a template: an optimizer's lists keep their sizes
_MOST_TEMPLATES = 8  # for calls that differ only in sizes that may not change


@dataclass(slots=True, eq=False)
class Plan:
    """How to run one op on one set of layouts. Operands are named by their place among the call's tensors."""

    op: Op
    mesh: DeviceMesh
    pool: Pool
    writes: Sequence[int] = ()
    result: Any = None  # meta tensors for new results, operands for written ones
    outputs: Sequence[Spec] = ()
    sent: SentSteps | None = None
    is_direct: bool = False  # a command is all that it takes
    is_simple: bool = False  # that, and it gives one new result and needs no random key
    # Reductions to carry out first, after which the call is looked up again.
    reductions: Sequence[tuple[int, Layout | Region]] = ()
    moves: Sequence[tuple[int, Layout | Region]] = ()
    uploads: Sequence[tuple[int, Spec, Layout | Region]] = ()
    fallback: Fallback | None = None
    on_host: bool = False  # the device has no kernel for it
    composite: Callable[..., Any] | None = None
    data_dependent: Step | None = None  # for an op whose results' shapes the workers must report
    may_copy: bool = False
    offset: int = 0  # of a view from its parent, in its own elements
    whole_product: WholeProduct | None = None


def plan_for(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    key: tuple[object, ...],
    specs: Sequence[Spec | None],
    scalars: Sequence[object],
    pool: Pool,
) -> Plan:
    """The plan of a call that has none yet: from one at other sizes if that can be, or else from the op's rule."""
    if op.is_view or op.rule is None or len(specs) > _MOST_OPERANDS:
        return make_plan(call_of(op, args, kwargs, specs, scalars), specs, pool)[0]
    forms: list[object] = [Template]
    operands: list[Spec] = []  # A plain tensor counts as replicated.
    for item in key:
        if type(item) is Plain:
            mesh = next(filter(None, specs)).layout.mesh
            item = spec_of(pool, Layout.replicated(mesh, item[0]), item[2], item[1])
            forms.append(Plain)
        if type(item) is Spec:
            operands.append(item)
            item = item.form
        forms.append(item)
    known: list[tuple[Template, Plan]] = pool.plans.find(general := tuple(forms)) or []
    layouts = [spec.layout for spec in operands]
    for template, plan in known:
        if (resized := template.resized(layouts)) is not None:
            return _resized(plan, operands, resized)
    plan, made = make_plan(call_of(op, args, kwargs, specs, scalars), specs, pool)
    if made and all(layout.mesh is plan.mesh for layout in layouts):
        pool.plans.add(general, [(made, plan), *known[: _MOST_TEMPLATES - 1]])
    return plan


def _resized(old: Plan, operands: list[Spec], resized: Resized) -> Plan:
    pool, (targets, results) = old.pool, resized
    if (like := old.sent) is None:
        reductions = [(place, targets[place]) for place, _ in old.reductions]
        return Plan(old.op, old.mesh, pool, reductions=reductions)
    specs = [
        spec_of(pool, layout, spec.dtype, strides) for (layout, strides), spec in zip(results, old.outputs)
    ]
    places: Sequence[Spec | None] = specs
    if len(specs) != len(like.results):
        supply = iter(specs)
        places = [spec and next(supply) for spec in like.results]
    sent = SentSteps(pool, like.outline, places, False)
    plan = Plan(old.op, old.mesh, pool, old.writes, old.result, specs, sent, old.is_direct, old.is_simple)
    if not old.is_direct:
        plan.moves = [(place, targets[place]) for place, _ in old.moves]
        plan.uploads = [_upload(pool, place, operands[place], targets[place]) for place, *_ in old.uploads]
    return plan


def local_view_plan(op: Op, parent: Spec, args: Args, kwargs: Kwargs) -> Plan | None:
    """The plan of a view, if it needs no rule. `args` are those after the tensor."""
    if kwargs or not op.local_view or not (view := op.local_view(parent.layout, parent.strides, *args)):
        return None
    pool, mesh = parent.pool, view.layout.mesh
    pool.attach(mesh)
    if view.by_rank:
        outline = _outline_by_rank(op, mesh, parent.dtype, *view.by_rank)
    elif view.shaping:
        outline = _view_outline(op, mesh, parent.dtype, view.shaping, _RESULT_SHAPE)
    else:
        constants = [tuple(arg) if type(arg) is list else arg for arg in args]
        outline = _view_outline(op, mesh, parent.dtype, op.function, *constants)
    specs = [spec_of(pool, view.layout, parent.dtype, view.strides, parent.bits)]
    plan = Plan(op, mesh, pool, (), None, specs, SentSteps(pool, outline, specs, True), is_direct=True)
    plan.may_copy, plan.offset = view.shaping is torch.reshape, view.offset
    return plan


@lru_cache(maxsize=1024)
def _view_outline(op: Op, mesh: DeviceMesh, dtype: torch.dtype, function: object, *args: object) -> Outline:
    return Outline(op.name, mesh, (wire_form(function), (Input(0), *args), {}), [dtype], ())


@lru_cache(maxsize=256)
def _outline_by_rank(
    op: Op, mesh: DeviceMesh, dtype: torch.dtype, kernel: Callable[..., Kernel], *args: object
) -> Outline:
    return Outline(op.name, mesh, partial(_for_rank, partial(kernel, *args), False), [dtype], ())


def _shapes_known(call: Call) -> bool:
    """Whether a meta run tells the results. Raises torch's own error for bad arguments."""
    if call.op.func in UNTRUSTED_META:
        return False
    try:
        results = call.outputs
    except NotImplementedError:
        return False
    except Exception as error:
        unknowable = any(tag in call.op.tags for tag in _DATA_DEPENDENT) and not isinstance(error, IndexError)
        if unknowable or "meta" in str(error).lower() or "fake" in str(error).lower():
            return False
        raise
    return all(
        r is None or isinstance(r, Operand) or (isinstance(r, torch.Tensor) and r.layout == torch.strided)
        for r in results
    ) and (any(r is not None for r in results) or bool(call.written))


def _ask_rule(call: Call) -> tuple[Local | Composite | None, Factors | None]:
    """Its answer, and the factors that were solved for it."""
    try:
        answer = call.op.rule(call, *call.all_positional(), **call.kwargs) if call.op.rule else None
        return (solve(call, answer), answer) if isinstance(answer, Factors) else (answer, None)
    except NotImplementedError as error:
        # Which ops have a meta kernel differs from one torch to the next.
        if "Meta" not in str(error):
            raise
        return None, None


def make_plan(call: Call, operand_specs: Sequence[Spec | None], pool: Pool) -> tuple[Plan, Template | None]:
    """The plan, and its template if it has one. `operand_specs` has None for a plain tensor."""
    pool.attach(call.mesh)
    op, call.prices = call.op, pool.prices(call.mesh)
    answer, factors = _ask_rule(call)
    if isinstance(answer, Composite):
        known = op.func is not None and not op.is_view and _shapes_known(call)
        result = call.result if known else None
        return Plan(op, call.mesh, pool, result=result, composite=answer.function), None
    plan = Plan(op, call.mesh, pool, [operand.index for operand in call.written])
    local = answer or _gathering(call)
    _plan_moves(plan, call, operand_specs, local.inputs)
    if plan.reductions:
        return plan, template_of(call, factors, local) if factors else None
    plan.on_host = _lacks_kernel(call, pool)
    if plan.on_host:
        reason = f"has no kernel for this on {call.mesh.device_type}, so workers run it on their CPUs"
        plan.fallback = Fallback(op.needs or op.name, reason)
    elif plan.moves and (gathered_bytes := _gathered_bytes(call, local, ruled=answer is not None)):
        plan.fallback = gathering(op.name, gathered_bytes)
    if answer is None and not _shapes_known(call):
        plan.data_dependent = _outline(plan, call, local, ()).step(min(call.mesh.workers), ())
        return plan, None
    plan.result, plan.may_copy, results = call.result, local.may_copy, call.outputs
    layouts = (
        local.outputs
        if answer
        else [Layout.replicated(call.mesh, r.shape) if torch.is_tensor(r) else None for r in results]
    )
    specs = [_spec(plan, result, layout) for result, layout in zip(results, layouts)]
    plan.outputs = [spec for spec in specs if spec is not None]
    plan.sent = SentSteps(pool, _outline(plan, call, local, specs), specs, op.is_view)
    if op.is_view:
        plan.offset, plan.result = plan.result.storage_offset(), None
    repeats = is_repeated(call, plan.outputs)
    plan.whole_product = whole_product(call, plan.outputs) if repeats else None
    plan.is_direct = not (plan.moves or plan.uploads or plan.fallback or plan.whole_product)
    plan.is_simple = (
        plan.is_direct and isinstance(plan.result, torch.Tensor) and not (plan.writes or op.is_random)
    )
    return plan, template_of(call, factors, local) if factors and not (plan.fallback or repeats) else None


def _lacks_kernel(call: Call, pool: Pool) -> bool:
    device, name, dtype = call.device, call.op.needs or call.op.name, call.operands[0].dtype
    if name in device.float_only_ops and not (dtype.is_floating_point or dtype.is_complex):
        return True
    return not device.is_host and name in pool.missing_kernels


def _gathered_bytes(call: Call, local: Local, ruled: bool) -> int:
    """What a fallback gathers. A rule that leaves every worker with all of every operand is one too."""
    pairs = [(x, target) for x, target in zip(call.operands, local.inputs) if target is not None]
    if local.small or any(
        isinstance(target, Region) or not Layout.replicated(call.mesh, x.shape).has_boxes_of(target)
        for x, target in pairs
    ):
        return 0
    # Nothing less would do for a write into a whole tensor, or for a single row.
    decisive = call.written or [x for x, _ in pairs]
    if ruled and not any(split.axes and split.size > 1 for x in decisive for split in x.layout.splits):
        return 0
    return sum(missing_elements(x.layout, target) * x.dtype.itemsize for x, target in pairs)


def _gathering(call: Call) -> Local:
    """Every worker runs the op on whole inputs."""
    inputs = [Layout.replicated(call.mesh, operand.shape) for operand in call.operands]
    kernel = call.kernel()
    if call.op.is_random:
        kernel = Kernel(wrappers.seeded, kernel.function, call.key, *kernel.args, **kernel.kwargs)
    return Local(inputs, [], kernel)


def _plan_moves(
    plan: Plan, call: Call, operand_specs: Sequence[Spec | None], targets: Sequence[Layout | Region | None]
) -> None:
    reductions, moves, uploads = [], [], []
    for operand, spec, target in zip(call.operands, operand_specs, targets, strict=True):
        if spec is None:
            uploads.append(_upload(plan.pool, operand.index, operand, target or operand.layout))
        elif target is spec.layout or (target is None and spec.layout.mesh is call.mesh):
            continue
        elif not spec.layout.holds(target := target or operand.layout):
            if not set(spec.layout.partial) <= set(getattr(target, "partial", ())):
                reductions.append((operand.index, target))
            moves.append((operand.index, target))
    plan.reductions, plan.moves, plan.uploads = tuple(reductions), tuple(moves), tuple(uploads)


def _upload(
    pool: Pool, place: int, plain: Operand | Spec, target: Layout | Region
) -> tuple[int, Spec, Layout | Region]:
    layout = target if isinstance(target, Layout) else plain.layout
    return place, spec_of(pool, layout, plain.dtype, dense_strides(plain.shape, plain.strides)), target


def _spec(plan: Plan, result: object, layout: Layout | None) -> Spec | None:
    if not isinstance(result, torch.Tensor):
        return None
    if layout is None or layout.shape != result.shape:
        raise RuntimeError(
            f"The rule of {plan.op.name} does not give a result of shape {tuple(result.shape)}."
        )
    if plan.op.is_view:
        return spec_of(plan.pool, layout, result.dtype, result.stride(), internals.lazy_bits(result))
    return spec_of(plan.pool, layout, result.dtype, fresh_strides(result.shape, result.stride()))


def _outline(plan: Plan, call: Call, local: Local, specs: Sequence[Spec | None]) -> Outline:
    kernel = local.kernel or call.kernel()
    made = (
        partial(_for_rank, kernel, plan.on_host) if callable(kernel) else _written_out(kernel, plan.on_host)
    )
    dtypes = [spec.dtype if spec else None for spec in specs]
    return Outline(call.op.name, call.mesh, made, dtypes, plan.writes, local.joint).shared()


def _for_rank(kernel: Callable[[int], Kernel], on_host: bool, rank: int) -> LocalCall:
    return _written_out(kernel(rank), on_host)


def _written_out(kernel: Kernel, on_host: bool) -> LocalCall:
    if on_host:
        kernel = Kernel(wrappers.on_host, kernel.function, LocalDevice(), *kernel.args, **kernel.kwargs)
    return kernel.function, *kernel.wire_arguments()


def assembled(plan: Plan, fresh: Sequence[torch.Tensor | None], tensors: Sequence[torch.Tensor]) -> object:
    """The op's result, from its new tensors and its operands."""
    if (
        type(plan.result) in (list, tuple)
        and len(plan.result) == len(fresh)
        and set(map(type, plan.result)) == {torch.Tensor}
    ):
        return type(plan.result)(fresh)
    supply = iter(fresh)

    def convert(leaf: object) -> object:
        if isinstance(leaf, Operand):
            return tensors[leaf.index]
        return next(supply) if isinstance(leaf, torch.Tensor) else leaf

    return mapped(plan.result, convert)
