"""How to cut a grid among workers, and which worker gets which piece. Needs no torch."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onemesh.layout import blocks

# How many axes each kind cuts.
KINDS = {"slab": 1, "pencil": 2, "block": 3}


class Decomposition(NamedTuple):
    """`counts` pieces along each axis of a grid, with a halo `widths` wide on faces but not on corners."""

    shape: tuple[int, ...]
    counts: tuple[int, ...]
    widths: tuple[int, ...]
    periodic: bool = False

    @property
    def kind(self) -> str:
        cut = sum(count > 1 for count in self.counts)
        return "slab" if cut < 2 else "block" if cut == len(self.shape) else "pencil"

    @property
    def piece(self) -> tuple[int, ...]:
        """The shape of the largest piece."""
        return tuple(-(-size // count) for size, count in zip(self.shape, self.counts))

    def face(self, axis: int) -> int:
        """The halo cells on one face of the largest piece."""
        return self.widths[axis] * math.prod(size for other, size in enumerate(self.piece) if other != axis)

    def sizes(self, axis: int) -> np.ndarray:
        """Those of the pieces along `axis`, but for the empty ones, which come last."""
        size, extra = divmod(self.shape[axis], self.counts[axis])
        return size + (np.arange(min(self.counts[axis], self.shape[axis])) < extra)

    def received(self, axis: int) -> dict[int, np.ndarray]:
        """For each distance along `axis`, how many layers each piece gets from the piece that far away."""
        count = len(sizes := self.sizes(axis))
        layers: dict[int, np.ndarray] = {}
        for direction in (-1, 1):
            missing = np.full(count, self.widths[axis])
            for distance in range(1, -(-self.widths[axis] // sizes[-1]) + 1):
                peers = np.arange(count) + direction * distance
                held = np.where(self.periodic | ((peers >= 0) & (peers < count)), sizes[peers % count], 0)
                taken = np.minimum(missing, held)
                missing = missing - taken
                # Round a periodic axis, a piece may be its own neighbour, or another's on both sides.
                if shift := direction * distance % count:
                    layers[shift] = layers.get(shift, 0) + taken
        return layers

    def total_halo(self) -> int:
        """The cells that all workers together receive in one step."""
        cells = math.prod(self.shape)
        return sum(
            int(layers.sum()) * (cells // size)
            for axis, size in enumerate(self.shape)
            for layers in self.received(axis).values()
        )


def best_decomposition(
    shape: Sequence[int],
    workers: int,
    halo: int | Sequence[int] = 1,
    kind: str = "auto",
    periodic: bool = False,
) -> Decomposition:
    """The one of its kind that moves the least. It cuts fewer axes only where it cannot cut that many."""
    shape, widths = _checked(shape, workers, halo, kind)
    choices = [Decomposition(shape, n, widths, periodic) for n in blocks.factorings(workers, len(shape))]

    def cuts(choice: Decomposition) -> int:
        return sum(count > 1 for count in choice.counts)

    def cost(choice: Decomposition) -> tuple[int, ...]:
        idle = workers - math.prod(map(min, choice.counts, shape))
        return idle, 0 if kind == "auto" else -cuts(choice), choice.total_halo(), math.prod(choice.piece)

    # Ties go to the first, which cuts early axes and so keeps rows long.
    return min((choice for choice in choices if cuts(choice) <= KINDS.get(kind, 3)), key=cost)


def arrange(decomposition: Decomposition, paths: Sequence[Sequence[str | None]]) -> np.ndarray:
    """For each piece, its worker's place in `paths`: the least halo leaves hosts, then racks, and so on up.

    Workers come in ring order, each with its switches from the top down and then its host.
    """
    counts, shape = decomposition.counts, decomposition.shape
    axes, units = range(len(counts)), _units(paths)

    def crossing(places: np.ndarray) -> list[int]:
        return [
            sum(decomposition.face(a) * int(np.count_nonzero(np.diff(unit[places], axis=a))) for a in axes)
            for unit in units
        ]

    def between(bricks: Sequence[int]) -> float:
        return sum((n - 1) * width / size for n, width, size in zip(bricks, decomposition.widths, shape))

    # Each host takes a brick of pieces, and each rack a brick of those, as far as their sizes allow.
    digits: list[tuple[int, int]] = []
    bricks = counts
    for unit in units:
        run = math.gcd(len(unit), *(np.flatnonzero(np.diff(unit)) + 1).tolist())
        fewer = (n for n in blocks.factorings(len(unit) // run, len(axes)) if not np.mod(bricks, n).any())
        smaller, bricks = bricks, min(fewer, key=between)
        digits += [(axis, smaller[axis] // bricks[axis]) for axis in reversed(axes)]
    # Where hosts or racks differ in size, plain rows may do better.
    choices = (
        _numbered(counts, [*first, *((axis, rest[axis]) for axis in order)])
        for first, rest in ((digits, bricks), ([], counts))
        for order in itertools.permutations(reversed(axes))
    )
    return min(choices, key=crossing)


def _units(paths: Sequence[Sequence[str | None]]) -> list[np.ndarray]:
    """For each level from hosts upwards, a number for the host or the switch that each worker is under."""
    return [
        np.cumsum([0, *(one[:depth] != other[:depth] for one, other in itertools.pairwise(paths))])
        for depth in range(max(map(len, paths)), 0, -1)
    ]


def _numbered(counts: Sequence[int], digits: Sequence[tuple[int, int]]) -> np.ndarray:
    """Counts through the pieces. Each digit is an axis and a base, and the first varies fastest."""
    places, coordinates, weight = np.zeros(counts, dtype=np.int64), list(np.indices(counts)), 1
    for axis, base in digits:
        coordinates[axis], digit = np.divmod(coordinates[axis], base)
        places, weight = places + digit * weight, weight * base
    return places


def _checked(
    shape: Sequence[int], workers: int, halo: int | Sequence[int], kind: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def are_integers(values: object, least: int) -> bool:
        integer = (int, np.integer)
        return isinstance(values, Sequence) and all(isinstance(x, integer) and x >= least for x in values)

    if not are_integers(shape, 1) or not 1 <= len(shape) <= 3:
        raise ValueError(f"shape must be 1 to 3 positive integers, not {shape!r}.")
    if not are_integers([workers], 1):
        raise ValueError(f"num_workers must be a positive integer, not {workers!r}.")
    widths = halo if isinstance(halo, Sequence) else [halo] * len(shape)
    if not are_integers(widths, 0) or len(widths) != len(shape):
        raise ValueError(f"halo must be an integer from 0 up, or one for each axis, not {halo!r}.")
    if kind != "auto" and kind not in KINDS:
        raise ValueError(f'kind is {kind!r}, but must be "auto", "slab", "pencil" or "block".')
    return tuple(map(int, shape)), tuple(map(int, widths))
