"""Reads topology files. A reader is a module with `read(lines)` and a SIGNATURE that finds its format."""

import os
from collections.abc import Iterable

from onemesh.text_files import at, read_lines
from onemesh.topology.merge import merge
from onemesh.topology.model import Topology
from onemesh.topology.readers import (
    hostfile,
    nccl_xml,
    nvidia_smi,
    onemesh_yaml,
    rocm_smi,
    slurm_conf,
    slurm_yaml,
)

_READERS = (nccl_xml, onemesh_yaml, slurm_conf, slurm_yaml, rocm_smi, nvidia_smi)

Path = str | os.PathLike[str]


def read_topology(paths: Path | Iterable[Path]) -> Topology:
    """One topology from one file or several, in any of the formats."""
    parts = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        with at(os.fspath(path)):
            lines = read_lines(path)
            text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))[:100_000]
            reader = next((reader for reader in _READERS if reader.SIGNATURE.search(text)), hostfile)
            parts.append((os.fspath(path), reader.read(lines)))
    return merge(parts)


def topology_files() -> list[str]:
    """The files that ONEMESH_TOPOLOGY names."""
    return [path for path in os.environ.get("ONEMESH_TOPOLOGY", "").split(os.pathsep) if path]
