"""How a tensor lies along one dimension of a mesh."""

from dataclasses import dataclass

REDUCE_OPS = ("sum", "mean", "min", "max", "product")


@dataclass(frozen=True)
class Shard:
    """Each worker holds a part of the tensor's dimension `dim`."""

    dim: int

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise TypeError(f"Shard takes a dimension as an integer, not {self.dim!r}.")

    def __repr__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True)
class Replicate:
    """Each worker holds the same values."""


@dataclass(frozen=True)
class Partial:
    """The value is the reduction, by `op`, of what the workers hold."""

    op: str = "sum"

    def __post_init__(self) -> None:
        if self.op not in REDUCE_OPS:
            raise ValueError(f"Partial has no op {self.op!r}: choose from {', '.join(REDUCE_OPS)}.")

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"


Placement = Shard | Replicate | Partial
