"""The table that `nvidia-smi topo -m` prints."""

import re

from onemesh.errors import InputError
from onemesh.text_files import at
from onemesh.topology.machine import MAX_DEVICES, PATHS, Device, Machine, parse_cpus
from onemesh.topology.model import Topology

# Another column follows. A host that is called gpu0 has its slots there, or nothing.
SIGNATURE = re.compile(r"(?i)^[ \t]*+GPU0[ \t]++[a-z][\w-]*+(?! ?=)", re.MULTILINE)

_GPU = re.compile(r"(?i)GPU[0-9]+")
_CELL = re.compile(rf"X|NV[0-9]{{1,3}}|C2C|SOC|{'|'.join(PATHS)}")
_RENAMED = {"SOC": "SYS", "C2C": "PHB"}
_MOST_LINKS_TO_PEERS = 18  # no GPU has more NVLinks, so a row that adds up to more goes through a switch


def read(lines: list[str]) -> Topology:
    rows = [(number, line.split()) for number, line in enumerate(lines, 1) if line.strip()]
    start = next(i for i, (_, words) in enumerate(rows) if SIGNATURE.match(" ".join(words)))
    number, header = rows[start]
    names = re.split(r"(?i) (?:CPU|NUMA|GPU) (?:Affinity|NUMA)", " ".join(header))[0].split()
    if "X" in map(str.upper, names):
        raise InputError(f"line {number}: the table's header is missing")
    if len(names) > MAX_DEVICES:
        raise InputError(f"line {number}: the table has more devices than the limit of {MAX_DEVICES}")
    body = rows[start + 1 : start + 1 + len(names)]
    if len(body) < len(names):
        with at(rows[-1][0]):
            raise InputError(f"the row of {names[len(body)]} is missing: is the file cut off?")
    cells = []
    for index, (number, words) in enumerate(body):
        with at(number):
            cells.append(_cells(words, names, index))
    gpus = [i for i, name in enumerate(names) if _GPU.fullmatch(name)]
    nics = [i for i in range(len(names)) if i not in gpus]
    tails = [body[i][1][len(names) + 1 :] for i in gpus]
    if body[gpus[-1]] is rows[-1] and len(tails[-1]) < min(map(len, tails[:-1]), default=0):
        raise InputError(f"line {rows[-1][0]}: the row is short: is the file cut off?")
    devices = tuple(_gpu(names[i].upper(), tail, header) for i, tail in zip(gpus, tails))
    legend = {words[0].upper(): words[1] for _, words in rows if len(words) == 2}
    machine = Machine(
        devices,
        tuple(Device(legend.get(f"{names[i].upper()}:", names[i])) for i in nics),
        tuple(sorted({device.numa for device in devices if device.numa is not None})),
        *_links([[cells[i][j] for j in gpus] for i in gpus]),
        {(g, n): cells[i][j] for g, i in enumerate(gpus) for n, j in enumerate(nics) if cells[i][j] in PATHS},
    )
    return Topology(machine=machine)


def _cells(words: list[str], names: list[str], index: int) -> list[str]:
    if words[0].upper() != names[index].upper():
        raise InputError(f"expected the row of {names[index][:40]}, not {words[0][:40]!r}: is the table cut?")
    cells = [word.upper() for word in words[1 : len(names) + 1]]
    if len(cells) < len(names):
        raise InputError(f"the row has {len(cells)} of {len(names)} cells: is the file cut off?")
    for column, cell in enumerate(cells):
        if not _CELL.fullmatch(cell) or (cell == "X") != (column == index):
            raise InputError(f"{cell[:20]!r} under {names[column][:40]} is not a connection of `topo -m`")
    return [_RENAMED.get(cell, cell) for cell in cells]


def _gpu(name: str, tail: list[str], header: list[str]) -> Device:
    # Where the two affinities are empty, the one word left is the last column, the GPU's own NUMA id.
    if header[-1].upper() == "ID" and len(tail) == 1:
        tail = []
    numa = parse_cpus(tail[1]) if len(tail) > 1 else ()
    return Device(name, numa[0] if numa else None, parse_cpus(tail[0]) if tail else ())


def _links(cells: list[list[str]]) -> tuple[dict[tuple[int, int], int], dict[int, int]]:
    counts = [[int(cell[2:]) if cell.startswith("NV") else 0 for cell in row] for row in cells]
    if any(sum(row) > _MOST_LINKS_TO_PEERS for row in counts):
        return {}, {gpu: max(row) for gpu, row in enumerate(counts) if any(row)}
    return {(i, j): n for i, row in enumerate(counts) for j, n in enumerate(row) if n and i < j}, {}
