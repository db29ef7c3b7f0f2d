"""What we know of each op, and the tables in which rules and handlers are registered."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from onemesh.runtime.protocol.functions import shipped
from onemesh.sharding.custom_ops import function_of
from onemesh.torch_compat import internals
from onemesh.torch_compat.internals import OpOverload
from onemesh.torch_compat.shape_functions import shape_function

# The names in the tables of rules that this version of torch lacks.
ABSENT: set[str] = set()


class _Absent:
    """An op that this version of torch lacks, and each of its overloads."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, overload: str) -> "_Absent":
        return self


class _Aten:
    """`torch.ops.aten` for the tables of rules, which must load on every supported torch."""

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, packet := getattr(torch.ops.aten, name, _Absent(name)))
        return packet


aten = _Aten()

# An op's arguments, which may be anything.
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Treatment = Callable[[Args, Kwargs], object]  # What is done at each call of one op: see `ops/entry.py`.
F = TypeVar("F", bound=Callable[..., object])

# By op. A rule is asked once for each new set of layouts; a handler takes over every call.
RULES: dict[OpOverload, Callable[..., object]] = {}
HANDLERS: dict[OpOverload, Callable[..., object]] = {}
COMPOSITES: set[OpOverload] = set()  # whose rules are written in other ops, so that their kernels never run
LOCAL_VIEWS: dict[OpOverload, Callable[..., Any]] = {}
# Ops, beside the pointwise ones, whose numbers change no shape and no plan.
FREE_SCALARS: set[OpOverload] = set()
# Ops whose meta kernel gives other shapes or dtypes than the real one: workers report them instead.
UNTRUSTED_META: set[OpOverload] = set()

# Schemas that do not mark these writes.
_UNDECLARED_WRITES = {"aten::native_batch_norm": ("running_mean", "running_var")}
_UNDECLARED_WRITES["aten::batch_norm_update_stats"] = _UNDECLARED_WRITES["aten::native_batch_norm"]
_UNDECLARED_VIEWS = {"aten::_unsafe_view"}
_SCALAR_TYPES = {"number", "Tensor", "float", "complex"}


@dataclass(eq=False)
class Op:
    name: str
    func: Any  # runs on plain tensors, and on meta ones
    # What workers run: see `Step`. None if only this process has the op.
    function: str | bytes | Callable[..., object] | None
    rule: Callable[..., Any] | None = None
    handler: Callable[..., object] | None = None
    names: tuple[str, ...] = ()
    positional: int = 0
    defaults: Kwargs = field(default_factory=dict)
    # Arguments, by place and by name, whose numbers are not in the key.
    scalars: frozenset[int | str] = frozenset()
    writes: tuple[str, ...] = ()
    outs: tuple[str, ...] = ()
    tags: tuple[torch.Tag, ...] = ()
    is_view: bool = False
    is_random: bool = False
    # Whether torch's settings, beside the default dtype, may change what it computes.
    reads_settings: bool = True
    # For an op of our own: the aten op whose kernel it runs, if a device may lack that.
    needs: str | None = None
    local_view: Callable[..., Any] | None = None
    shape_function: Callable[..., Any] | None = None  # see `torch_compat/shape_functions.py`

    def __reduce__(self) -> tuple[object, ...]:
        """For a worker, which only writes out its call. It may lack a custom op that this process has."""
        func = self.func if getattr(self.func, "namespace", None) == "aten" else None
        return Op, (self.name, func, self.function, None, None, self.names, self.positional, self.defaults)


def overloads(ops: object) -> Iterator[OpOverload]:
    """Each overload named by an op, a packet or a list of them. A packet leaves out its `out=` forms."""
    for op in ops if isinstance(ops, list | tuple) else [ops]:
        if isinstance(op, internals.OpOverloadPacket):
            every = (getattr(op, name) for name in op.overloads())
            yield from (o for o in every if not any(a.is_out for a in internals.schema(o).arguments))
        elif isinstance(op, _Absent):
            ABSENT.add(op.name)
        else:
            yield internals.custom_op_overload(op)


def handler(*ops: object) -> Callable[[F], F]:
    """Register `function(op, *args, **kwargs)` to take over ops. It sees real tensors, at every call."""

    def register(function: F) -> F:
        HANDLERS.update(dict.fromkeys(overloads(ops), function))
        return function

    return register


def local_view(*ops: object) -> Callable[[F], F]:
    """Register `function(layout, strides, *args)`, which is asked before a view's rule: see `calls.LocalView`."""

    def register(function: F) -> F:
        LOCAL_VIEWS.update(dict.fromkeys(overloads(ops), function))
        return function

    return register


def _takes_number(argument: torch.Argument) -> bool:
    kind = str(argument.type).removeprefix("Optional[").removeprefix("List[").rstrip("]")
    return kind in _SCALAR_TYPES


def describe(func: OpOverload) -> Op:
    schema = internals.schema(func)
    arguments = schema.arguments
    free = torch.Tag.pointwise in func.tags or func in FREE_SCALARS
    writes = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    aliases = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
    function: str | bytes | None = str(func)
    if func.namespace not in ("aten", "prims"):
        function = shipped(found) if (found := function_of(func)) else None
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
        local_view=LOCAL_VIEWS.get(func),
        shape_function=shape_function(func),
    )


def _signature(func: OpOverload, skip: Iterable[str]) -> list[tuple[str, str]]:
    arguments = internals.schema(func).arguments
    return [(a.name, str(a.type)) for a in arguments if not a.is_out and a.name not in skip]


@functools.cache
def sibling(func: OpOverload, name: str) -> Any:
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


def base_name(func: OpOverload) -> str:
    return internals.schema(func).name.partition("::")[2]
