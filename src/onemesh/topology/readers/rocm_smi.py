"""What `rocm-smi --showtopo` prints."""

import re

from onemesh.errors import InputError
from onemesh.topology.machine import MAX_DEVICES, Device, Machine
from onemesh.topology.model import Topology

SIGNATURE = re.compile(r"(?i)ROCm\s+System\s+Management|between\s+two\s+GPUs")

_NUMA = re.compile(r"GPU ?\[?([0-9]{1,4})\]? ?: ?\(TOPOLOGY\) NUMA (NODE|AFFINITY) ?: ?(-?[0-9]{1,4})")


def read(lines: list[str]) -> Topology:
    rows = [(number, " ".join(line.upper().split())) for number, line in enumerate(lines, 1) if line.strip()]
    types = _table(rows, "LINK TYPE BETWEEN")
    if types is None:
        raise InputError(f"line {rows[-1][0]}: there is no table of link types: is the file cut off?")
    hops = _table(rows, "HOPS BETWEEN")
    if hops is None or len(hops) != len(types):
        hops = [["1"] * len(types)] * len(types)
    stated = {(int(found[1]), found[2]): int(found[3]) for _, row in rows if (found := _NUMA.fullmatch(row))}
    if not any("END OF ROCM" in row for _, row in rows) and (len(types) - 1, "AFFINITY") not in stated:
        raise InputError(f"line {rows[-1][0]}: the log ends before its NUMA nodes do: is the file cut off?")
    numas = [stated.get((gpu, "NODE"), -1) for gpu in range(len(types))]
    machine = Machine(
        tuple(Device(f"GPU{gpu}", numa if numa >= 0 else None) for gpu, numa in enumerate(numas)),
        numa_nodes=tuple(sorted({numa for numa in numas if numa >= 0})),
        links={
            (i, j): 1
            for i, row in enumerate(types)
            for j, kind in enumerate(row)
            if i < j and kind == "XGMI" and hops[i][j] == "1"
        },
    )
    return Topology(machine=machine)


def _table(rows: list[tuple[int, str]], title: str) -> list[list[str]] | None:
    start = next((i + 1 for i, (_, row) in enumerate(rows[:-1]) if title in row), None)
    if start is None:
        return None
    number, names = rows[start][0], rows[start][1].split()
    if len(names) > MAX_DEVICES or not all(re.fullmatch("GPU[0-9]+", name) for name in names):
        raise InputError(f"line {number}: expected a header of 1 to {MAX_DEVICES} GPUs: is the file cut off?")
    table = []
    for index, name in enumerate(names, start + 1):
        number, row = rows[index] if index < len(rows) else (rows[-1][0], "")
        if row.split()[:1] != [name] or len(row.split()) != len(names) + 1:
            raise InputError(f"line {number}: the row of {name} is missing or short: is the file cut off?")
        table.append(row.split()[1:])
    return table
