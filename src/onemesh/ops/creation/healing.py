"""An op that overwrites all of a tensor reads none of it, so it must also work on the result of a failed op."""

import contextlib
from functools import partial

from onemesh.nested import leaves
from onemesh.runtime.protocol.commands import HEALING
from onemesh.runtime.protocol.plans import Steps
from onemesh.sharding.op_table import Args, Kwargs, Op, Treatment
from onemesh.sharding.overwrites import OVERWRITING
from onemesh.tensors import fallback
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import Value, run_plan
from onemesh.tensors.writes import covers
from onemesh.torch_compat import internals

_OF_LISTS = ("aten::_foreach_zero_", "aten::_foreach_copy_")


def healing(op: Op, usual: Treatment) -> Treatment:
    if (name := internals.schema(op.func).name) not in OVERWRITING and name not in _OF_LISTS:
        return usual

    def treatment(args: Args, kwargs: Kwargs) -> object:
        # In a graph, this step would keep its neighbours from fusing.
        if fallback.recorded.reports is not None:
            return usual(args, kwargs)
        read = {x._node.storage for x in leaves(args[1:], kwargs) if isinstance(x, Tensor)}
        storages = [x._node.storage for x in leaves(args[0]) if _is_whole(x) and x._node.storage not in read]
        values = [storage.value for storage in storages]
        for storage in storages:
            _heal(storage.value, True)
            storage.drop_views()
        try:
            return usual(args, kwargs)
        except BaseException:
            for storage, value in zip(storages, values):
                with contextlib.suppress(RuntimeError):
                    storage.replace(value)
                    _heal(value, False)
            raise

    return treatment


def _is_whole(x: object) -> bool:
    if not isinstance(x, Tensor) or type(storage := x._node.storage) is not Storage:
        return False
    return (x._node is storage or covers(x)) and type(storage.value) is Value


def _heal(value: Value, heals: bool) -> None:
    """Failed pieces get fresh memory. Without `heals`, that is taken back."""
    spec, call = value.spec, (HEALING, (), dict[str, object]())
    plan = partial(Steps, HEALING, spec.layout.mesh, call, [spec.output()], (0,))
    run_plan((HEALING, spec), plan, [value], scalars=(heals,))
