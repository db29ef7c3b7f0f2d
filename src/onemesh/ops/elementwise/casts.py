"""Under `fsdp`, autocast's copy of a parameter is made before that is gathered, so that half as much travels."""

from typing import Any

import torch

from onemesh.sharding.op_table import Args, Kwargs, Op, Treatment, aten
from onemesh.tensors.sharded_parameters import CastCopy, cast_pieces, forward
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, wrap


def casting_pieces(op: Op, usual: Treatment) -> Treatment:
    def treatment(args: Args, kwargs: Kwargs) -> object:
        copy = _sharded_copy(*args, **kwargs) if forward.depth else None
        return usual(args, kwargs) if copy is None else copy

    return treatment if op.func is aten._to_copy.default else usual


def _sharded_copy(tensor: Any, dtype: torch.dtype | None = None, **options: object) -> Tensor | None:
    node = tensor._node
    if type(node) is not Storage or dtype not in (torch.bfloat16, torch.float16) or any(options.values()):
        return None
    spec = node.value.spec
    if not spec.gathered_on_use or spec.dtype is not torch.float32 or node.parameter.unit.kept:
        return None
    storage = Storage(cast_pieces(node.value, dtype))
    CastCopy(storage, node)
    return wrap(storage)
