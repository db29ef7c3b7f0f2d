"""While a list of experts runs, its router's choice comes to the controller: see `parallel/expert/lists.py`.

Masks and counts that are made from the choice are then plain tensors, and picking each expert's rows waits for nothing.
"""

import torch

from onemesh.nested import mapped
from onemesh.sharding.op_table import Args, Kwargs, Op, Treatment, base_name
from onemesh.tensors.sharded_parameters import forward
from onemesh.tensors.tensor import Tensor

_CHOOSING = frozenset({"topk", "sort", "max", "argmax"})


def fetching_choice(op: Op, usual: Treatment) -> Treatment:
    if op.func.namespace != "aten" or base_name(op.func) not in _CHOOSING or op.outs:
        return usual

    def treatment(args: Args, kwargs: Kwargs) -> object:
        result, scores = usual(args, kwargs), args[0]
        if forward.experts and scores.shape[-1:] == (forward.experts,) and scores.is_floating_point():
            return mapped(
                result, lambda x: x.to_torch() if isinstance(x, Tensor) and x.dtype is torch.int64 else x
            )
        return result

    return treatment
