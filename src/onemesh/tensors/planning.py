"""From a call to a plan: ask the op's rule, and send the plan to the workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from onemesh.layout.layout import Layout, Region
from onemesh.layout.strides import dense_strides, fresh_strides
from onemesh.layout.volumes import missing_elements
from onemesh.nested import mapped
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import LocalDevice, Step
from onemesh.runtime.protocol.plans import LocalCall, Steps
from onemesh.sharding import wrappers
from onemesh.sharding.calls import Call, Composite, Kernel, Local, Operand
from onemesh.sharding.factors import Factors, solve
from onemesh.sharding.op_table import UNTRUSTED_META
from onemesh.tensors.fallback import Fallback, gathering
from onemesh.tensors.repeated import WholeProduct, whole_product
from onemesh.tensors.values import SentPlan, Spec, spec_of
from onemesh.torch_compat import internals

_DATA_DEPENDENT = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


@dataclass
class Plan:
    """How to run one op on one set of layouts. Operands are named by their place among the call's tensors."""

    call: Call
    pool: Pool
    # Reductions to carry out first, after which the call is looked up again.
    reductions: list[tuple[int, Layout | Region]] = field(default_factory=list)
    moves: list[tuple[int, Layout | Region]] = field(default_factory=list)
    uploads: list[tuple[int, Spec, Layout | Region]] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    fallback: Fallback | None = None
    on_host: bool = False  # the device has no kernel for it
    composite: Callable[..., Any] | None = None
    sent: SentPlan | None = None
    data_dependent: Step | None = None  # for an op whose results' shapes the workers must report
    outputs: list[Spec] = field(default_factory=list)
    result: Any = None  # meta tensors for new results, operands for written ones
    is_simple: bool = False  # one new result, and nothing else to do
    may_copy: bool = False
    whole_product: WholeProduct | None = None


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


def _ask_rule(call: Call) -> Local | Composite | None:
    try:
        answer = call.op.rule(call, *call.all_positional(), **call.kwargs) if call.op.rule else None
        return solve(call, answer) if isinstance(answer, Factors) else answer
    except NotImplementedError as error:
        # Which ops have a meta kernel differs from one torch to the next.
        if "Meta" not in str(error):
            raise
        return None


def make_plan(call: Call, operand_specs: Sequence[Spec | None], pool: Pool) -> Plan:
    """`operand_specs` has each operand's spec, or None for a plain tensor."""
    pool.attach(call.mesh)
    op, call.prices = call.op, pool.prices(call.mesh)
    answer = _ask_rule(call)
    if isinstance(answer, Composite):
        known = op.func is not None and not op.is_view and _shapes_known(call)
        return Plan(call, pool, composite=answer.function, result=call.result if known else None)
    plan = Plan(call, pool, writes=[operand.index for operand in call.written])
    local = answer or _gathering(call)
    plan.on_host = _lacks_kernel(call, pool)
    if plan.on_host:
        reason = f"has no kernel for this on {call.mesh.device_type}, so workers run it on their CPUs"
        plan.fallback = Fallback(op.needs or op.name, reason)
    elif gathered_bytes := _gathered_bytes(call, local, ruled=answer is not None):
        plan.fallback = gathering(op.name, gathered_bytes)
    _plan_moves(plan, operand_specs, local.inputs)
    if plan.reductions:
        return plan
    if answer is None and not _shapes_known(call):
        plan.data_dependent = _steps(plan, local, ()).first
        return plan
    plan.result, plan.may_copy = call.result, local.may_copy
    layouts = (
        local.outputs
        if answer
        else [Layout.replicated(call.mesh, r.shape) if torch.is_tensor(r) else None for r in call.outputs]
    )
    specs = [_spec(plan, result, layout) for result, layout in zip(call.outputs, layouts)]
    plan.outputs = [spec for spec in specs if spec is not None]
    plan.sent = SentPlan(pool, _steps(plan, local, specs))
    plan.whole_product = whole_product(call, plan.outputs)
    extras = plan.moves or plan.uploads or plan.writes or plan.fallback or plan.whole_product
    plan.is_simple = isinstance(plan.result, torch.Tensor) and not extras
    return plan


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
    plan: Plan, operand_specs: Sequence[Spec | None], targets: Sequence[Layout | Region | None]
) -> None:
    for operand, spec, target in zip(plan.call.operands, operand_specs, targets, strict=True):
        if spec is None:
            target = target or operand.layout
            layout = target if isinstance(target, Layout) else operand.layout
            strides = dense_strides(operand.shape, operand.strides)
            spec = spec_of(plan.pool, layout, operand.dtype, strides)
            plan.uploads.append((operand.index, spec, spec.layout if target is layout else target))
        elif target is None and spec.layout.mesh is plan.call.mesh:
            continue
        elif not spec.layout.holds(target := target or operand.layout):
            if not set(spec.layout.partial) <= set(getattr(target, "partial", ())):
                plan.reductions.append((operand.index, target))
            plan.moves.append((operand.index, target))


def _spec(plan: Plan, result: object, layout: Layout | None) -> Spec | None:
    if not isinstance(result, torch.Tensor):
        return None
    if layout is None or layout.shape != result.shape:
        raise RuntimeError(
            f"The rule of {plan.call.op.name} does not give a result of shape {tuple(result.shape)}."
        )
    if plan.call.op.is_view:
        return spec_of(plan.pool, layout, result.dtype, result.stride(), internals.lazy_bits(result))
    return spec_of(plan.pool, layout, result.dtype, fresh_strides(result.shape, result.stride()))


def _steps(plan: Plan, local: Local, specs: Sequence[Spec | None]) -> Steps:
    call, kernel = plan.call, local.kernel
    outputs = [spec and spec.output(call.op.is_view) for spec in specs]
    if callable(kernel):
        return Steps(call.op.name, call.mesh, partial(_for_rank, kernel, plan.on_host), outputs, plan.writes)
    return Steps(
        call.op.name, call.mesh, _written_out(kernel or call.kernel(), plan.on_host), outputs, plan.writes
    )


def _for_rank(kernel: Callable[[int], Kernel], on_host: bool, rank: int) -> LocalCall:
    return _written_out(kernel(rank), on_host)


def _written_out(kernel: Kernel, on_host: bool) -> LocalCall:
    if on_host:
        kernel = Kernel(wrappers.on_host, kernel.function, LocalDevice(), *kernel.args, **kernel.kwargs)
    return kernel.function, *kernel.wire_arguments()


def assembled(plan: Plan, fresh: Sequence[torch.Tensor | None], tensors: Sequence[torch.Tensor]) -> object:
    """The op's result, from its new tensors and its operands."""
    supply = iter(fresh)

    def convert(leaf: object) -> object:
        if isinstance(leaf, Operand):
            return tensors[leaf.index]
        return next(supply) if isinstance(leaf, torch.Tensor) else leaf

    return mapped(plan.result, convert)
