"""Which input indices each result of a convolution, pooling or padding reads, along one dimension."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from onemesh.layout.layout import Split
from onemesh.layout.mesh import DeviceMesh

Range = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each of `size` results reads the range `bounds(index)` of `source` inputs. Neither end ever goes back.

    Bounds may lie outside the input, as padding does.
    """

    size: int
    source: int
    bounds: Callable[[int], Range]
    skew: int | None = None  # what the op adds to a split's skew; None centres it

    @staticmethod
    def sliding(size: int, source: int, extent: int, stride: int = 1, padding: int = 0) -> "Window":
        return Window(size, source, lambda i: (i * stride - padding, i * stride - padding + extent))

    @staticmethod
    def adaptive(size: int, source: int) -> "Window":
        """Equal shares of the input, each rounded outwards."""
        return Window(size, source, lambda i: (i * source // size, -(-(i + 1) * source // size)))

    @staticmethod
    def embedding(size: int, source: int, start: int, step: int = 1) -> "Window":
        """The input goes to every `step`-th index from `start`, which may be negative."""
        skew = size - source - 2 * start if step == 1 else None
        return Window(size, source, lambda i: (-((start - i) // step), (i - start) // step + 1), skew)

    def _low(self, index: int) -> int:
        return min(max(self.bounds(index)[0], 0), self.source)

    def _high(self, index: int) -> int:
        return min(max(self.bounds(index)[1], 0), self.source)

    def reach(self, start: int, stop: int) -> Range:
        """The inputs that a range of results needs. The whole result gets the whole input."""
        if stop - start == self.size:
            return 0, self.source
        return (self._low(start), self._high(stop - 1)) if start < stop else (0, 0)

    def reversed(self) -> "Window":
        """The window of the gradient: each input needs the results that read it."""
        results = range(self.size)

        def bounds(index: int) -> Range:
            return bisect_right(results, index, key=self._high), bisect_right(results, index, key=self._low)

        return Window(self.source, self.size, bounds)

    def placed(self, split: Split, mesh: DeviceMesh) -> Split:
        """The result's split, given the input's: of those that move the least, the nearest to balanced.

        An op that is repeated thus never drags the pieces to one side.
        """
        if not split.axes:
            return Split.whole(self.size)
        if self.size == self.source:
            return split.ordered(mesh)
        balanced = Split.whole(self.size).over(mesh, split.axes)
        skew = 0 if self.skew is None else split.skew + self.skew
        if not split.in_order or 2 * abs(skew) * len(split.parts) > self.size:
            return balanced
        results, edges = range(self.size), [0]
        for held, even in zip(split.edges[1:-1], balanced.edges[1:-1]):
            ends = bisect_right(results, held, key=self._high), bisect_left(results, held, key=self._low)
            edges.append(min(max(even, min(ends)), max(ends)))
        return Split.cut_at(split.axes, [*edges, self.size], skew)
