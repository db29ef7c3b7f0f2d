"""Runs the native function that checks a structured op's arguments and sizes its results, without its kernel.

torch covers these with meta kernels in Python, which take up to a hundred times as long. The functional form of a
structured op runs that function and then calls the `out=` form, which a tensor subclass can take over.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.torch_compat.internals import OpOverload, make_wrapper, no_torch_function

_KEY = "CompositeExplicitAutogradNonFunctional"
_META = torch.device("meta")


class _Blank(torch.Tensor):
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: object = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if not (outs := _outs(func)):
            raise NotImplementedError(f"The shape function calls {func}.")
        results = [(kwargs or {})[name] for name in outs]
        return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def _outs(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def blank_operand(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """What a shape function takes for a tensor."""
    return make_wrapper(_Blank, shape, strides, 0, None, dtype, torch.strided, _META)


def shape_function(op: OpOverload) -> Callable[..., Any] | None:
    """It takes `blank_operand`s and gives meta tensors. Some checks, such as those of dtypes, it leaves out."""
    structured = op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())
    structured = structured and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEY)
    if not structured or op._schema.is_mutable or torch.Tag.view_copy in op.tags:
        return None
    return functools.partial(op._op_dk, torch._C._dispatch_key_parse(_KEY))
