"""Higher-order ops, which take functions: they run as torch defines them in other ops, which autograd records."""

from onemesh.tensors import fallback
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import higher_order

# The others belong to torch's compilers, and their definitions need not be differentiable.
_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map_impl")


def _run(name: str, definition: higher_order.Definition, /, *args: object, **kwargs: object) -> object:
    if definition is None or name not in (*_CONTROL_FLOW, "flex_attention"):
        raise NotImplementedError(
            f"torch's higher-order op {name} cannot take onemesh tensors: use ordinary ops, or .cpu() its inputs."
        )
    if name == "flex_attention":
        fallback.report(
            fallback.Fallback(name, "has no fused kernel here, so it stores all attention scores")
        )
    return definition(*args, **kwargs)


higher_order.catch(Tensor, _run)
higher_order.skip_compiling(Tensor)
