"""The schedules that the report animates. The page carries out their transfers itself, on small numbers."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

from onemesh.collectives.schedules.algorithms import variants
from onemesh.collectives.schedules.group import locate
from onemesh.collectives.schedules.verifier import given, promised, verify

RANKS = range(2, 13)
SIDE_BY_SIDE = ("broadcast", "reduce", "all_reduce", "all_gather", "reduce_scatter")


@cache
def player_section() -> dict[int, dict[str, object]]:
    return {
        ranks: {
            "tree": _script("all_reduce", "tree", ranks, segments=2),
            **{collective: _script(collective, "ring", ranks) for collective in SIDE_BY_SIDE},
        }
        for ranks in RANKS
    }


def _script(collective: str, algorithm: str, size: int, segments: int = 1) -> dict[str, object]:
    """Each step lists its moves as source, target, chunk, and whether the target adds."""
    group = locate([f"host{rank}" for rank in range(size)])
    schedule = replace(next(variants(collective, algorithm, group)), segments=segments)
    verify(schedule)
    steps: dict[int, list[list[int]]] = defaultdict(list)
    for rank in range(size):
        for when, step in schedule.rounds(rank).items():
            for peer, start, stop, reduce in step.receives:
                steps[when] += [[peer, rank, chunk, int(reduce)] for chunk in range(start, stop)]
    cells = [[(schedule, rank, chunk) for chunk in range(schedule.chunks)] for rank in range(size)]
    return {
        "channels": schedule.channels,
        "given": [[int(bool(given(*cell))) for cell in row] for row in cells],
        # The contributors that each chunk of the result must have, as a bit for each rank.
        "promised": [[(promised(*cell) or (0,))[0] for cell in row] for row in cells],
        "steps": [moves for _, moves in sorted(steps.items())],
    }
