"""A collective call without its data: the key of its plan, and what all ranks must agree on."""

import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from onemesh.collectives.schedules import algorithms

COLLECTIVES = (*algorithms.COLLECTIVES, "barrier")
OPS = ("sum", "mean", "min", "max", "product", "and", "or", "xor")
SIGNATURE = struct.Struct("7q")


def _digest(value: object) -> int:
    return zlib.crc32(str(value).encode())


_DTYPE_NAMES = {_digest(d): str(d)[6:] for d in vars(torch).values() if isinstance(d, torch.dtype)}


class Request(NamedTuple):
    collective: str
    dtype: torch.dtype = torch.uint8  # the caller's
    count: int = 0  # type: ignore[assignment]  # elements in the whole buffer
    op: str | None = None
    root: int | None = None
    counts: tuple[int, ...] | None = None  # elements of each rank's part
    in_place: bool = True  # this rank's part is a slice of the whole, at its own offset
    algorithm: str | None = None

    def signature(self) -> bytes:
        uneven = self.counts is not None and len(set(self.counts)) > 1
        return SIGNATURE.pack(
            COLLECTIVES.index(self.collective),
            _digest(self.dtype),
            self.count,
            -1 if self.op is None else OPS.index(self.op),
            -1 if self.root is None else self.root,
            _digest(self.counts) if uneven else 0,
            _digest(self.algorithm) if self.algorithm else 0,
        )


def _describe(words: tuple[int, ...]) -> str:
    collective, dtype, count, op, root, split, algorithm = words
    name = COLLECTIVES[collective]
    details = [f"size {count}"] * (name not in ("barrier", "all_to_all"))
    details += [_DTYPE_NAMES.get(dtype, "?")] * (name != "barrier")
    details += [OPS[op]] * (op >= 0) + [f"root {root}"] * (root >= 0)
    details += [f"uneven split {split:08x}"] * bool(split) + [f"algorithm {algorithm:08x}"] * bool(algorithm)
    return f"{name}({', '.join(details)})"


def _list(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def disagreement(signatures: bytes, names: Iterable[str]) -> str:
    """Say who asked for what, given every rank's signature and what to call that rank."""
    callers: dict[tuple[int, ...], list[str]] = {}
    for words, name in zip(SIGNATURE.iter_unpack(signatures), names):
        callers.setdefault(words, []).append(name)
    parts = (f"{_list(ranks)} called {_describe(words)}" for words, ranks in callers.items())
    return f"Ranks disagree: {'; '.join(parts)}. All must call the same collective, op, size and dtype."
