"""Two ways to give every place in space an owning rank: by planes, and by segments of a curve."""

from dataclasses import dataclass

import torch
from torch import Tensor

from onemesh.comm.communicator import Communicator

_BINS = 256
_REFINEMENTS = 3  # a plane is placed to within 256⁻³ of its particles' extent


@dataclass(frozen=True)
class Planes:
    """Recursive coordinate bisection. Plane r parts the ranks below r from r and those above, in its range.

    Ranks that are close in the mesh, and so in the network, get regions that are close in space.
    """

    axes: Tensor
    places: Tensor

    def __call__(self, positions: Tensor) -> Tensor:
        first = positions.new_zeros(len(positions), dtype=torch.int64)
        stop = first + len(self.axes)
        for _ in range((len(self.axes) - 1).bit_length()):
            first, stop = self._descend(positions, first, stop)
        return first

    def _descend(self, positions: Tensor, first: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        middle = (first + stop) // 2
        along = positions.gather(1, self.axes[middle, None])[:, 0]
        above = (along >= self.places[middle]) | (middle == first)
        return torch.where(above, middle, first), torch.where(above, stop, middle)

    @staticmethod
    def balancing(comm: Communicator, positions: Tensor, weights: Tensor, old: "Planes | None") -> "Planes":
        """Planes that share out the weight evenly. Old ones keep their axes where they can, so little moves."""
        size, positions = comm.size, positions.double()
        planes = Planes(positions.new_zeros(size, dtype=torch.int64), positions.new_zeros(size))
        first = positions.new_zeros(len(positions), dtype=torch.int64)
        stop, ranges = first + size, [(0, size)]
        while ranges := [(a, b) for a, b in ranges if b - a > 1]:
            middles = first.new_tensor([(a + b) // 2 for a, b in ranges])
            shares = positions.new_tensor([((a + b) // 2 - a) / (b - a) for a, b in ranges])
            active = stop - first > 1
            node, own = torch.searchsorted(middles, ((first + stop) // 2)[active]), positions[active]
            both = torch.cat([own, -own], 1)
            bounds = both.new_full((len(ranges), both.shape[1]), -torch.inf)
            comm.all_reduce(bounds.scatter_reduce_(0, node[:, None].expand_as(both), both, "amax"), "max")
            high, negated_low = bounds.nan_to_num(neginf=0).chunk(2, 1)
            extents = high + negated_low
            favoured = 0 if old is None else torch.nn.functional.one_hot(old.axes[middles], own.shape[1])
            axes = (extents * (1 + favoured)).argmax(1)
            low, extent = (t.gather(1, axes[:, None])[:, 0] for t in (-negated_low, extents))
            along = own.gather(1, axes[node, None])[:, 0]
            planes.axes[middles] = axes
            planes.places[middles] = _quantiles(comm, along, weights[active], node, shares, low, extent)
            first, stop = planes._descend(positions, first, stop)
            ranges = [half for a, b in ranges for half in ((a, (a + b) // 2), ((a + b) // 2, b))]
        return planes


def _quantiles(
    comm: Communicator, x: Tensor, weights: Tensor, node: Tensor, shares: Tensor, low: Tensor, extent: Tensor
) -> Tensor:
    """For each node, the place below which lies its share of the weight: by ever finer histograms."""
    width = extent.clamp(min=1e-200) * (1 + 1e-9)
    for _ in range(_REFINEMENTS):
        width = width / _BINS
        # The first bin takes all that lies below the range, and the last all above it.
        bins = ((x - low[node]) / width[node]).floor().clamp(-1, _BINS).long() + 1
        histogram = x.new_zeros(len(low) * (_BINS + 2)).index_add_(0, node * (_BINS + 2) + bins, weights)
        comm.all_reduce(histogram)
        below = histogram.view(len(low), -1).cumsum(1)
        target = shares[:, None] * below[:, -1:]
        chosen = (below[:, 1:_BINS] < target).sum(1, keepdim=True)
        low = low + chosen[:, 0] * width
    return low + width * (below.gather(1, chosen + 1) - target < target - below.gather(1, chosen))[:, 0]


@dataclass(frozen=True)
class Segments:
    """Extends any labelling of the particles to all of space: segments of the Z-order curve, each with an owner."""

    low: Tensor
    lengths: Tensor
    starts: Tensor
    ranks: Tensor

    def __call__(self, positions: Tensor) -> Tensor:
        low, lengths, starts, ranks = (t.to(positions.device) for t in vars(self).values())
        return ranks[torch.searchsorted(starts, _z_order(positions, low, lengths), right=True)]

    @staticmethod
    def fitting(positions: Tensor, labels: Tensor, low: Tensor, lengths: Tensor) -> "Segments":
        keys, order = _z_order(positions, low, lengths).sort()
        labels = labels[order]
        changes = labels.diff().nonzero()[:, 0]
        starts = keys[changes + 1] - (keys[changes + 1] - keys[changes]) // 2
        return Segments(low, lengths, starts, torch.cat([labels[:1], labels[changes + 1]]))


def _z_order(positions: Tensor, low: Tensor, lengths: Tensor) -> Tensor:
    bits = min(62 // positions.shape[1], 40)
    cells = ((positions.double() - low) / lengths * 2**bits).long().clamp(0, 2**bits - 1)
    keys = cells.new_zeros(len(cells))
    for bit in reversed(range(bits)):
        for axis in cells.unbind(1):
            keys = keys * 2 + (axis >> bit & 1)
    return keys
