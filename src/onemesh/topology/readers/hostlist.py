"""Slurm's host lists, such as node[01-04,7],gpu[1-2]-ib. Names are counted before any is made."""

import itertools
import math
import re

from onemesh.errors import InputError

MAX_NAMES = 200_000

_ITEM = re.compile(r"(?:[^\s,\[\]]++|\[[^\[\]]*+\])++")
_NUMBERS = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


class Expander:
    """Expands the lists of one file, which share one limit."""

    def __init__(self) -> None:
        self.left = MAX_NAMES

    def __call__(self, text: str) -> list[str]:
        if text.count("[") != text.count("]") or _ITEM.sub("", text).replace(",", "").strip():
            raise InputError(f"the brackets in {text[-60:]!r} do not match: is the file cut off?")
        return [name for item in _ITEM.findall(text) for name in self._expand(item)]

    def _expand(self, item: str) -> list[str]:
        pieces = re.split(r"[\[\]]", item)
        fixed = "".join(pieces[::2])
        if len(fixed) > 255 or len(pieces) > 17 or not fixed.isprintable():
            raise InputError(f"{item[:60]!r} is too long for a name, or has control characters")
        ranges = [[_numbers(part, item) for part in piece.split(",")] for piece in pieces[1::2]]
        self.left -= math.prod(sum(len(numbers) for numbers, _ in parts) for parts in ranges)
        if self.left < 0:
            raise InputError(f"{item[:60]!r} takes the file past the limit of {MAX_NAMES:,} names")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[str(n).zfill(width) for run, width in parts for n in run] for parts in ranges]
        return ["".join(parts) for parts in itertools.product(*choices)]


def _numbers(part: str, item: str) -> tuple[range, int]:
    found = _NUMBERS.fullmatch(part)
    if not found or int(found[2] or found[1]) < int(found[1]):
        raise InputError(f"{part[:40]!r} in {item[:60]!r} is not a number or a rising range")
    return range(int(found[1]), int(found[2] or found[1]) + 1), len(found[1])


def compress(names: list[str]) -> str:
    """A host list that expands to `names`, in their order."""
    runs: list[tuple[str, list[list[str]]]] = []  # a prefix, and its ranges as first and last number
    for name in names:
        prefix = name.rstrip("0123456789")
        number = name[len(prefix) :]
        if not (number and runs and runs[-1][0] == prefix and runs[-1][1][-1][0]):
            runs.append((prefix, [[number, number]]))
        elif number == str(int((last := runs[-1][1][-1])[1]) + 1).zfill(len(last[0])):
            last[1] = number
        else:
            runs[-1][1].append([number, number])
    lists = [(prefix, ",".join(a if a == b else f"{a}-{b}" for a, b in ranges)) for prefix, ranges in runs]
    return ",".join(f"{prefix}[{text}]" if {*text} & {*",-"} else prefix + text for prefix, text in lists)
