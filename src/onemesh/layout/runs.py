"""Parts of a dimension that follow one another, as runs of equal length: 10 over 4 is ((2, 3), (2, 2)).

That is a few numbers however many workers there are, and so is all that is worked out here.
"""

from collections.abc import Iterable, Iterator

Runs = tuple[tuple[int, int], ...]  # (count of parts, length of each). Neighbours differ in length.


def compressed(runs: Iterable[tuple[int, int]]) -> Runs:
    result: list[tuple[int, int]] = []
    for count, length in runs:
        if result and result[-1][1] == length:
            count += result.pop()[0]
        if count:
            result.append((count, length))
    return tuple(result)


def lengths(runs: Runs) -> Iterator[int]:
    return (length for count, length in runs for _ in range(count))


def bounds(runs: Runs, index: int) -> tuple[int, int]:
    """Where a part starts and stops."""
    start = 0
    for count, length in runs:
        if index < count:
            return start + index * length, start + (index + 1) * length
        start, index = start + count * length, index - count
    raise IndexError("There is no such part.")


def length_of(runs: Runs, index: int) -> int:
    start, stop = bounds(runs, index)
    return stop - start


def divided(runs: Runs, ways: int, unit: int = 1) -> Runs:
    """Each part dealt out evenly, in whole units, the larger parts first."""
    result: list[tuple[int, int]] = []
    for count, length in runs:
        small, larger = divmod(length // unit, ways)
        uneven = [(larger, (small + 1) * unit), (ways - larger, small * unit)]
        result += uneven * count if larger else [(count * ways, small * unit)]
    return compressed(result)


def merged(runs: Runs, ways: int) -> Runs:
    """Every `ways` parts made one."""
    result, begun, total = [], 0, 0  # the parts of an unfinished one, and their length
    for count, length in runs:
        taken = min(count, -begun % ways)
        begun, total = begun + taken, total + taken * length
        if begun in (0, ways):
            whole, rest = divmod(count - taken, ways)
            result += [(begun // ways, total), (whole, ways * length)]
            begun, total = rest, rest * length
    return compressed(run for run in result if run[0])


def halfway(first: Runs, second: Runs) -> Runs:
    """The parts whose edges lie halfway between those of two that have as many, rounded down."""
    result, total = [], 0  # the sum of the two edges so far
    others, left, other = iter(second), 0, 0
    for count, length in first:
        while count:
            if not left:
                left, other = next(others)
            both = length + other
            taken = 1 if both % 2 else min(count, left)
            result.append((taken, (total + both) // 2 - total // 2))
            count, left, total = count - taken, left - taken, total + taken * both
    return compressed(result)


def clipped(runs: Runs, low: int, high: int) -> Runs:
    """What each part has of the indices from `low` up to `high`."""
    result, start = [], 0
    for count, length in runs:
        # Lengths change only at the two parts that hold an end.
        ends = [min(max((end - start) // (length or 1), 0), count) for end in (low, high)]
        cuts = sorted({0, count, *ends, *(min(end + 1, count) for end in ends)})
        for first, last in zip(cuts, cuts[1:]):  # noqa: RUF007
            begin = start + first * length
            result.append((last - first, max(min(begin + length, high) - max(begin, low), 0)))
        start += count * length
    return compressed(result)
