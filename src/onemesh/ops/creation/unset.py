"""The ops that an unset tensor allows: they overwrite it, copy it or take its shape. See `tensors/unset.py`."""

from onemesh.ops.creation import kernels
from onemesh.ops.creation.factories import created
from onemesh.sharding.op_table import Args, Kwargs, Op, Treatment
from onemesh.sharding.overwrites import LIKE, OVERWRITING
from onemesh.tensors.tensor import Tensor
from onemesh.tensors.unset import Unset
from onemesh.tensors.writes import covers
from onemesh.torch_compat import internals

_COPYING = ("aten::clone", "aten::_to_copy")


def allowing_unset(op: Op, usual: Treatment) -> Treatment:
    name = internals.schema(op.func).name
    if name not in OVERWRITING and name not in LIKE and name not in _COPYING:
        return usual

    def treatment(args: Args, kwargs: Kwargs) -> object:
        tensor = args[0]
        if not isinstance(tensor, Tensor) or type(unset := tensor._node.storage.value) is not Unset:
            return usual(args, kwargs)
        storage, spec = tensor._node.storage, unset.spec
        others = [x._node.storage for x in args[1:] if isinstance(x, Tensor)]
        leaving = name in _COPYING and str(kwargs.get("device", "cpu")) != "cpu"
        if (name in OVERWRITING and not covers(tensor)) or storage in others or leaving:
            raise RuntimeError(unset.message)
        empty = created(kernels.full, spec.layout, spec.dtype, None).new_empty_strided(
            spec.shape, spec.strides
        )
        storage.drop_views()
        storage.value, filled = empty._node.value, False  # type: ignore[attr-defined]
        storage.value.spec = spec
        try:
            result = usual(args, kwargs)
            filled = name in OVERWRITING
        finally:
            if not filled:
                storage.drop_views()
                storage.value = unset
        if name in _COPYING and isinstance(result, Tensor):
            copy = result._node.storage
            copy.drop_views()
            copy.value = Unset(copy.value.spec, unset.message)
        return result

    return treatment
