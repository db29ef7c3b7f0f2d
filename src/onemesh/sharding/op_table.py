"""What we know of each op, and the tables in which rules and handlers are registered."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from onemesh.runtime.protocol.functions import shipped
from onemesh.sharding.custom_ops import function_of
from onemesh.torch_compat import internals


class _Absent:
    """An op that this version of torch lacks, and each of its overloads."""

    def __getattr__(self, overload: str) -> "_Absent":
        return self


class _Aten:
    """`torch.ops.aten` for the tables of rules, which must load on every supported torch."""

    def __init__(self) -> None:
        self.absent: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if not hasattr(torch.ops.aten, name):
            self.absent.append(name)
        setattr(self, name, packet := getattr(torch.ops.aten, name, _Absent()))
        return packet


aten = _Aten()

# By op. A rule is asked once for each new set of layouts; a handler takes over every call.
RULES: dict[Any, Callable[..., Any]] = {}
HANDLERS: dict[Any, Callable[..., Any]] = {}
# Ops, beside the pointwise ones, whose numbers change no shape and no plan.
FREE_SCALARS: set[Any] = set()
# Ops whose meta kernel gives other shapes or dtypes than the real one: workers report them instead.
UNTRUSTED_META: set[Any] = set()

# Schemas that do not mark these writes.
_UNDECLARED_WRITES = {"aten::native_batch_norm": ("running_mean", "running_var")}
_UNDECLARED_WRITES["aten::batch_norm_update_stats"] = _UNDECLARED_WRITES["aten::native_batch_norm"]
_UNDECLARED_VIEWS = {"aten::_unsafe_view"}
_SCALAR_TYPES = {"number", "Tensor", "float", "complex"}


@dataclass(eq=False)
class Op:
    name: str
    func: Any  # runs on plain tensors, and on meta ones
    function: Any  # what workers run: see `Step`. None if only this process has the op
    rule: Callable[..., Any] | None = None
    handler: Callable[..., Any] | None = None
    names: tuple[str, ...] = ()
    positional: int = 0
    defaults: dict[str, Any] = field(default_factory=dict)
    # Arguments, by place and by name, whose numbers are not in the key.
    scalars: frozenset[int | str] = frozenset()
    writes: tuple[str, ...] = ()
    outs: tuple[str, ...] = ()
    tags: tuple[Any, ...] = ()
    is_view: bool = False
    is_random: bool = False
    reads_settings: bool = (
        True  # whether torch's settings, beside the default dtype, may change what it computes
    )
    needs: str | None = (
        None  # for an op of our own: the aten op whose kernel it runs, if a device may lack that
    )


def overloads(ops: Any) -> Iterator[Any]:
    """Each overload named by an op, a packet or a list of them. A packet leaves out its `out=` forms."""
    for op in ops if isinstance(ops, list | tuple) else [ops]:
        if isinstance(op, internals.OpOverloadPacket):
            every = (getattr(op, name) for name in op.overloads())
            yield from (o for o in every if not any(a.is_out for a in internals.schema(o).arguments))
        elif not isinstance(op, _Absent):
            yield internals.custom_op_overload(op)


def handler(*ops: Any) -> Callable[[Any], Any]:
    """Register `function(op, *args, **kwargs)` to take over ops. It sees real tensors, at every call."""

    def register(function: Any) -> Any:
        HANDLERS.update(dict.fromkeys(overloads(ops), function))
        return function

    return register


def _takes_number(argument: Any) -> bool:
    kind = str(argument.type).removeprefix("Optional[").removeprefix("List[").rstrip("]")
    return kind in _SCALAR_TYPES


def describe(func: Any) -> Op:
    schema = internals.schema(func)
    arguments = schema.arguments
    free = torch.Tag.pointwise in func.tags or func in FREE_SCALARS
    writes = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    aliases = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
    function: Any = str(func)
    if func.namespace not in ("aten", "prims"):
        function = function_of(func)
        function = function and shipped(function)
    return Op(
        name=str(func),
        func=func,
        function=function,
        rule=RULES.get(func),
        handler=HANDLERS.get(func),
        names=tuple(a.name for a in arguments),
        positional=sum(not a.kwarg_only for a in arguments),
        defaults={a.name: a.default_value for a in arguments if a.has_default_value()},
        scalars=frozenset(
            key for i, a in enumerate(arguments) if free and _takes_number(a) for key in (i, a.name)
        ),
        writes=(*writes, *_UNDECLARED_WRITES.get(schema.name, ())),
        outs=tuple(a.name for a in arguments if a.is_out),
        tags=tuple(func.tags),
        is_view=aliases or schema.name in _UNDECLARED_VIEWS,
        reads_settings=not (aliases or torch.Tag.pointwise in func.tags),
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
    )


def _signature(func: Any, skip: Iterable[str]) -> list[tuple[str, str]]:
    arguments = internals.schema(func).arguments
    return [(a.name, str(a.type)) for a in arguments if not a.is_out and a.name not in skip]


@functools.cache
def sibling(func: Any, name: str) -> Any:
    """The overload of aten's `name` that takes the same arguments as `func` but for `out`, if there is one."""
    options = ("dtype", "layout", "device", "pin_memory")
    candidates = (
        list(overloads(getattr(aten, name)))
        if func.namespace == "aten" and hasattr(torch.ops.aten, name)
        else []
    )
    for skip in ((), options):
        for other in candidates:
            if other is not func and _signature(other, skip) == _signature(func, skip):
                return other
    return None


def base_name(func: Any) -> str:
    return internals.schema(func).name.partition("::")[2]
