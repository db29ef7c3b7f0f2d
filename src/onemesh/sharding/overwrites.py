"""The ops that do not read the values of their first tensor, by name."""

# They replace every element.
OVERWRITING = frozenset(
    f"aten::{name}_"
    for name in "copy fill zero normal uniform random bernoulli exponential geometric cauchy log_normal".split()  # noqa: SIM905
)
# They take only its shape, dtype or device, for a new tensor that is left unfilled.
EMPTY_LIKE = frozenset(["aten::empty_like", "aten::new_empty", "aten::new_empty_strided"])
# The same, for any new tensor.
LIKE = EMPTY_LIKE.union(
    [f"aten::{name}_like" for name in ("zeros", "ones", "full", "rand", "randn", "randint")],
    [f"aten::new_{name}" for name in ("zeros", "ones", "full")],
)
