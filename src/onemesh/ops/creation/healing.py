"""An op that overwrites all of a tensor reads none of it, so it must also work on the result of a failed op."""

import contextlib
from collections.abc import Callable

from onemesh.layout.strides import may_overlap
from onemesh.nested import leaves
from onemesh.runtime.protocol.commands import HEALING, Run
from onemesh.runtime.protocol.plans import Steps
from onemesh.runtime.protocol.sites import user_site
from onemesh.sharding.op_table import Args, Kwargs, Op
from onemesh.sharding.overwrites import OVERWRITING
from onemesh.tensors import fallback
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.values import SentPlan, Value
from onemesh.torch_compat import internals

Treatment = Callable[[Args, Kwargs], object]
_OF_LISTS = ("aten::_foreach_zero_", "aten::_foreach_copy_")


def healing(op: Op, usual: Treatment) -> Treatment:
    if (name := internals.schema(op.func).name) not in OVERWRITING and name not in _OF_LISTS:
        return usual

    def treatment(args: Args, kwargs: Kwargs) -> object:
        if (
            fallback.recorded.reports is not None
        ):  # In a graph, this step would keep its neighbours from fusing.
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
    fills = x._node is storage or (
        x.nbytes == storage.value.spec.nbytes and not may_overlap(x.shape, x.stride())
    )
    return fills and type(storage.value) is Value


def _heal(value: Value, heals: bool) -> None:
    """Failed pieces get fresh memory. Without `heals`, that is taken back."""
    pool, spec = value.pool, value.spec
    if (sent := pool.plans.find(key := (HEALING, spec))) is None:
        pool.attach(spec.layout.mesh)
        steps = Steps(HEALING, spec.layout.mesh, (HEALING, (), {}), [spec.output()], (0,))
        sent = pool.plans.add(key, SentPlan(pool, steps))
    pool.stream.emit(Run(sent.mask, sent.handle, (value.handle,), (), (heals,), user_site()))
