"""Slurm's topology.conf, tree or block, and the output of `scontrol show topology`."""

import re
from collections.abc import Iterator

from onemesh.errors import InputError
from onemesh.text_files import at
from onemesh.topology.model import Topology
from onemesh.topology.readers.hostlist import Expander
from onemesh.topology.readers.switches import Switch, build_tree

SIGNATURE = re.compile(r"(?i)^[^#\n]{0,200}\b(SwitchName|BlockName)\s*=", re.MULTILINE)

_KEY = re.compile(r"(?<!\S)([A-Za-z]++)\s*+=")
_IGNORED = {"linkspeed", "level", "blocksizes", "blocksize", "blockindex"}  # LinkSpeed has no unit


def read(lines: list[str]) -> Topology:
    expand = Expander()
    switches = []
    for number, line in _statements(lines):
        with at(number):
            values = _values(line)
            name = values.get("switchname") or values.get("blockname")
            if name:
                hosts, children = expand(values.get("nodes", "")), expand(values.get("switches", ""))
                if hosts or children or "blockname" not in values:  # Slurm allows an empty block
                    switches.append(
                        Switch(name, number, hosts, children, is_empty="(null)" in line or '""' in line)
                    )
            elif values.keys() - _IGNORED and "aggregatedblock" not in values:
                raise InputError("the line has no SwitchName or BlockName")
    if not switches:
        raise InputError("no switch or block has nodes")
    return build_tree(switches)


def _statements(lines: list[str]) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, line in enumerate(lines, 1):
        line = line.partition("#")[0].rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if statement := "".join(parts).strip():
                yield number - len(parts) + 1, statement
            parts = []
    if parts:
        raise InputError(f"line {len(lines)}: the line is continued, but the file ends: is it cut off?")


def _values(line: str) -> dict[str, str]:
    before, *pairs = _KEY.split(line)
    if before.lower().startswith("include"):
        raise InputError("Include is not followed: join the files into one")
    if before:
        raise InputError(f"expected Key=value, not {before.strip()[:40]!r}")
    values: dict[str, str] = {}
    for written, value in zip(pairs[::2], pairs[1::2]):
        key, value = written.lower(), value.strip().strip('"')
        if key not in {"switchname", "blockname", "aggregatedblock", "nodes", "switches", *_IGNORED}:
            raise InputError(f"{written[:40]!r} is not a key of topology.conf")
        if key in values:
            raise InputError(f"{written} is given twice")
        if value.endswith(","):
            raise InputError(f"{written} ends with a comma: is the file cut off?")
        if key.endswith("name") and (len(value.split()) != 1 or not value.isprintable()):
            raise InputError(f"{value[:40]!r} is not one name: is the file cut off?")
        values[key] = "" if value == "(null)" else value
    return values
