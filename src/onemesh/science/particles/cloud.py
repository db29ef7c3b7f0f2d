"""A worker's side of `Particles`: migration, the halo of ghost particles, and forces."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh.comm.communicator import Communicator
from onemesh.science.expressions.program import Program
from onemesh.science.irregular.shuffles import Shuffle, start_transfer, transfer
from onemesh.science.particles.owners import Planes, Segments
from onemesh.science.particles.pairs import Neighbours, cell_numbers, find_neighbours, sum_forces


class Space(NamedTuple):
    low: tuple[float, ...]
    high: tuple[float, ...]
    periodic: tuple[bool, ...]
    cutoff: float
    skin: float  # lists reach this much further, so that they last until a particle has moved half of it

    @property
    def reach(self) -> float:
        return self.cutoff + self.skin


class PositionCheck(NamedTuple):
    drifted: bool  # too far for the neighbour lists
    invalid: tuple[int, list[float]] | None  # a particle that is not finite, or outside a closed box


class Halo(NamedTuple):
    shuffle: Shuffle
    shifts: Tensor  # added to the positions that are sent, to make them periodic images
    neighbours: Neighbours


class Cloud:
    def __init__(self, comm: Communicator, space: Space) -> None:
        self.space = space
        self.owners: Planes | Segments | None = None
        self.anchors: Tensor | None = None  # the positions at the last migration
        self.halo: Halo | None = None
        self.is_stale = True  # whether the last check has found the lists out of date on any worker
        self.planned: tuple[Shuffle, Tensor] | None = None

    @property
    def nbytes(self) -> int:
        """What `workers` counts as memory."""
        lists = (*self.halo.neighbours, self.halo.shifts, self.halo.shuffle.rows) if self.halo else ()
        return sum(tensor.nbytes for tensor in (self.anchors, *lists) if tensor is not None)


def check_positions(
    comm: Communicator, cloud: Cloud, positions: Tensor, ids: Tensor, measure: bool
) -> PositionCheck:
    """Without `measure`, it says only whether they are valid."""
    check = _checked(cloud, positions, ids, measure)
    if measure:
        comm.all_reduce(stale := ids.new_tensor([check.drifted]), "max")
        cloud.is_stale = bool(stale)
    return check


def _checked(cloud: Cloud, positions: Tensor, ids: Tensor, measure: bool) -> PositionCheck:
    space = cloud.space
    if not len(positions):
        return PositionCheck(cloud.anchors is None, None)
    drift = math.inf
    if not measure:
        drift = positions.sum().item()
    elif cloud.anchors is not None:
        moved = (positions - cloud.anchors).square_()
        drift = torch.mv(moved, moved.new_ones(moved.shape[1])).max().item()
    if not math.isfinite(drift) or not all(space.periodic):
        low, high, periodic = (positions.new_tensor(x) for x in space[:3])
        valid = (positions.isfinite() & (periodic.bool() | ((positions >= low) & (positions <= high)))).all(1)
        for row in (~valid).nonzero()[:1, 0]:
            return PositionCheck(True, (int(ids[row]), positions[row].tolist()))
    return PositionCheck(not drift <= (space.skin / 2) ** 2, None)


def plan_migration(
    comm: Communicator, cloud: Cloud, positions: Tensor, rebalance: bool | Tensor | Segments
) -> int:
    """The number of particles that this worker will own. `rebalance` may be weights, or the new owners."""
    positions = wrapped(positions, cloud.space)
    if isinstance(rebalance, Segments):
        cloud.owners = rebalance
    elif rebalance is not False or cloud.owners is None:
        weights = rebalance if isinstance(rebalance, Tensor) else positions.new_ones(len(positions))
        old = cloud.owners if isinstance(cloud.owners, Planes) else None
        cloud.owners = Planes.balancing(comm, positions, weights.double(), old)
    shuffle = Shuffle(comm, cloud.owners(positions))
    cloud.planned = shuffle, positions
    return sum(shuffle.received)


def migrate(comm: Communicator, cloud: Cloud, *fields: Tensor) -> list[Tensor]:
    """The positions, then `fields`, at their new owners. Particles that are close in space end close in memory."""
    assert cloud.planned is not None
    (shuffle, positions), cloud.planned, cloud.halo = cloud.planned, None, None
    positions = shuffle.send(comm, positions)
    order = cell_numbers(positions, cloud.space.reach)[0].argsort(stable=True)
    cloud.anchors, cloud.is_stale = positions.index_select(0, order), False
    return [cloud.anchors.clone(), *(shuffle.send(comm, field).index_select(0, order) for field in fields)]


def pair_forces(
    comm: Communicator,
    cloud: Cloud,
    program: Program,
    scalars: Sequence[float],
    entries: Sequence[float],
    positions: Tensor,
    *fields: Tensor,
) -> list[Tensor]:
    if cloud.is_stale:  # The controller asks again, after a migration.
        return [torch.empty_like(positions), positions.new_empty(len(positions))][: len(program.outputs)]
    if cloud.halo is None:
        assert cloud.anchors is not None
        cloud.halo = _halo(comm, cloud.anchors, cloud.space)
    shuffle, shifts, neighbours = cloud.halo
    owned, dimensions = positions.shape
    columns = [positions, *(field[:, None] if field.ndim == 1 else field for field in fields)]
    table = positions.new_empty((owned + sum(shuffle.received), sum(column.shape[1] for column in columns)))
    torch.cat([column.to(table.dtype) for column in columns], 1, out=table[:owned])
    outgoing = table.index_select(0, shuffle.rows)
    outgoing[:, :dimensions] += shifts
    arrival = start_transfer(comm, outgoing, shuffle.sent, table[owned:], shuffle.received)
    return sum_forces(
        neighbours, table, dimensions, cloud.space.cutoff, program, scalars, entries, arrival.wait
    )


def wrapped(positions: Tensor, space: Space) -> Tensor:
    low, high, periodic = (positions.new_tensor(x) for x in space[:3])
    outside = periodic.bool() & ((positions < low) | (positions >= high))
    rows = outside.any(1).nonzero()[:, 0]
    images = low + (positions[rows] - low).remainder(high - low)
    # A hair below `low` rounds up to `high`, which is outside.
    images = torch.where(images < high, images, low)
    return positions.index_copy(0, rows, torch.where(outside[rows], images, positions[rows]))


def _halo(comm: Communicator, positions: Tensor, space: Space) -> Halo:
    """A worker gets every particle, and every image, within reach of the box round its own particles."""
    dimensions = positions.shape[1]
    # Rounding must not lose a pair at the very edge of the reach.
    reach = space.reach + 8 * torch.finfo(positions.dtype).eps * max(map(abs, space.low + space.high))
    bounds = positions.new_full((comm.size, 2, dimensions), math.nan)
    comm.all_gather(bounds, torch.stack(positions.aminmax(dim=0)) if len(positions) else bounds[0].clone())
    boxes = bounds.tolist()
    everyone = torch.arange(len(positions), device=positions.device)
    found = [(everyone[:0], everyone[:0], positions[:0])]
    for rank, (lows, highs) in enumerate(boxes):
        # For each axis, the images of this worker's box that come near that worker's.
        images = []
        for axis, (first, last) in enumerate(zip(*boxes[comm.rank])):
            length = space.high[axis] - space.low[axis]
            turns = math.ceil(reach / length) if space.periodic[axis] else 0
            low, high = lows[axis] - reach, highs[axis] + reach
            offsets = (turn * length for turn in range(-turns, turns + 1))
            images.append([(s, low - s, high - s) for s in offsets if first + s <= high and last + s >= low])
        if not all(images):
            continue
        rows, shifts = everyone, torch.zeros_like(positions)
        for axis, choices in enumerate(images):
            along = positions[:, axis][rows]
            offset, lower, upper = positions.new_tensor(choices).T[:, :, None]
            image, kept = ((along >= lower) & (along <= upper)).nonzero().unbind(1)
            rows, shifts = rows[kept], shifts.index_select(0, kept)
            shifts[:, axis] = offset[image, 0]
        if rank == comm.rank:
            kept = shifts.any(1).nonzero()[:, 0]
            rows, shifts = rows[kept], shifts[kept]
        found.append((torch.full_like(rows, rank), rows, shifts))
    ranks, rows, shifts = map(torch.cat, zip(*found))
    shuffle = Shuffle(comm, ranks, rows)
    ghosts = transfer(comm, positions[shuffle.rows] + shifts, shuffle.sent, shuffle.received)
    return Halo(shuffle, shifts, find_neighbours(torch.cat([positions, ghosts]), len(positions), reach))
