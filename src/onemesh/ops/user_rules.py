"""`register_rule`: a rule for an op of the user's."""

from collections.abc import Callable, Sequence

from onemesh.ops.entry import treatments
from onemesh.ops.registry import einsum_rule
from onemesh.sharding.op_table import RULES, describe, overloads
from onemesh.torch_compat import internals


def register_rule(
    op: Callable[..., object] | Sequence[Callable[..., object]], equation: str, *, whole: str = ""
) -> None:
    """Tell onemesh how an op of your own splits: `register_rule(torch.ops.my.scale, "ij,j->ij")`.

    There is one term for each tensor argument. A factor that the result lacks is summed over, unless it is in
    `whole`, which names the factors that every worker needs in full.
    """
    if not all(isinstance(func, internals.OpOverload) for func in overloads(op)):
        raise TypeError(f"register_rule takes an op from torch.ops or torch.library.custom_op, not {op!r}.")
    for func in overloads(op):
        if describe(func).function is None and not internals.is_composite(func):
            raise ValueError(f"Workers cannot run {func}: its kernel must be a plain Python function.")
    factors = einsum_rule(equation, whole, probe=True)
    for func in overloads(op):
        RULES[func] = factors  # The user's replaces any other.
        treatments.pop(id(func), None)  # Plans are keyed on the `Op`, which the next call makes afresh.
