"""How to cut a grid among workers, and which worker gets which piece. Needs no torch."""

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
        return np.array(
            [stop - start for ((start, stop),) in blocks.cut(((0, self.shape[axis]),), [self.counts[axis]])]
        )

    def received(self, axis: int) -> dict[int, np.ndarray]:
        """For each distance along `axis`, how many layers each piece gets from the piece that far away."""
        sizes, count = self.sizes(axis), self.counts[axis]
        layers: dict[int, np.ndarray] = {}
        for direction in (-1, 1):
            missing, distance = np.where(sizes > 0, self.widths[axis], 0), 0
            while missing.any() and (self.periodic or distance < count - 1):
                distance += 1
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
    choices = [
        Decomposition(shape, counts, widths, periodic) for counts in blocks.factorings(workers, len(shape))
    ]

    def cuts(choice: Decomposition) -> int:
        return sum(count > 1 for count in choice.counts)

    def cost(choice: Decomposition) -> tuple[int, ...]:
        idle = workers - math.prod(map(min, choice.counts, shape))
        return idle, 0 if kind == "auto" else -cuts(choice), choice.total_halo(), math.prod(choice.piece)

    # Ties go to the first, which cuts early axes and so keeps rows long.
    return min((choice for choice in choices if cuts(choice) <= KINDS.get(kind, 3)), key=cost)


def arrange(decomposition: Decomposition, groups: Sequence[int] = ()) -> np.ndarray:
    """For each piece, its worker's place in ring order.

    `groups` are the workers in a host, then in a rack. Each takes a brick of pieces, joined at their largest faces.
    """
    counts = decomposition.counts
    axes, joined = range(len(counts)), [1] * len(counts)
    digits: list[tuple[int, int]] = []  # (axis, base), from the one that varies fastest

    def face(axis: int) -> tuple[int, int]:
        return decomposition.face(axis) * math.prod(joined) // joined[axis], axis

    def join(axis: int, base: int) -> None:
        digits.append((axis, base))
        joined[axis] *= base

    for group in groups:
        if group < math.prod(counts) and group % math.prod(joined) == 0:
            for prime in _primes(group // math.prod(joined)):
                if fitting := [axis for axis in axes if counts[axis] // joined[axis] % prime == 0]:
                    join(max(fitting, key=face), prime)
    for axis in sorted(axes, key=face, reverse=True):
        join(axis, counts[axis] // joined[axis])

    places, coordinates, weight = np.zeros(counts, dtype=np.int64), list(np.indices(counts)), 1
    for axis, base in digits:
        coordinates[axis], digit = np.divmod(coordinates[axis], base)
        places, weight = places + digit * weight, weight * base
    return places


def group_sizes(hosts: Sequence[object], racks: Sequence[object]) -> list[int]:
    """The `groups` for workers in ring order: the largest runs that never straddle two hosts, or racks."""
    return [
        math.gcd(len(names), *(at for at in range(1, len(names)) if names[at] != names[at - 1]))
        for names in (hosts, racks)
    ]


def _primes(number: int) -> list[int]:
    factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [*_primes(number // factor), factor] if factor else []


def _checked(
    shape: Sequence[int], workers: int, halo: int | Sequence[int], kind: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def are_integers(values: object, least: int) -> bool:
        return isinstance(values, Sequence) and all(
            isinstance(x, int | np.integer) and x >= least for x in values
        )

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
