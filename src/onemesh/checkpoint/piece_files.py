"""Writes pieces to safetensors files, and reads any box of a tensor back from them."""

import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from onemesh.layout import spans
from onemesh.layout.spans import Box
from onemesh.runtime.protocol.packing import put, take

_BLOCK = 1 << 22


class Source(NamedTuple):
    """One stored piece of a tensor."""

    file: str
    key: str
    box: Box


class Fingerprint(NamedTuple):
    size: int
    crc32: int


def fingerprint(path: str) -> Fingerprint:
    size = crc = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return Fingerprint(size, crc)


def sync(path: str | os.PathLike[str]) -> None:
    """Wait until a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: str, pieces: Mapping[str, torch.Tensor]) -> Fingerprint:
    stored, seen = {}, set()
    for key, piece in pieces.items():
        piece = piece.detach().resolve_conj().resolve_neg().contiguous()
        # safetensors has no complex128, and refuses tensors that share memory.
        piece = torch.view_as_real(piece) if piece.is_complex() else piece
        memory = piece.untyped_storage().data_ptr()
        stored[key] = piece.clone() if memory in seen else piece
        seen.add(memory)
    save_file(stored, path)
    sync(path)
    return fingerprint(path)


def read(
    boxes: Sequence[tuple[Box, torch.dtype, Sequence[Source]]], device: torch.device
) -> list[torch.Tensor]:
    """Files are mapped, so only the parts that a box overlaps are read."""
    files: dict[str, Any] = {}
    results = []
    for box, dtype, sources in boxes:
        results.append(torch.empty(spans.box_shape(box), dtype=dtype, device=device))
        for source in sources:
            common = [spans.overlap(held, wanted) for held, wanted in zip(source.box, box)]
            if all(held for held, _ in common):
                if source.file not in files:
                    files[source.file] = safe_open(source.file, "pt")
                stored = files[source.file].get_tensor(source.key)
                # As pairs of reals: in the file they may not be aligned as complex numbers must be.
                target = torch.view_as_real(results[-1]) if stored.ndim > len(box) else results[-1]
                there, here = (tuple(pair[side] for pair in common) for side in (0, 1))
                put(target, here, take(stored, there))
    return results


def write_task(
    comm: Any, path: str, pieces: Mapping[str, torch.Tensor], mine: Sequence[str]
) -> Fingerprint | None:
    return write(path, {key: pieces[key] for key in mine}) if mine else None


def read_task(comm: Any, boxes: Any) -> list[torch.Tensor]:
    return read(boxes, comm.device)


def look_task(
    comm: Any, visible: Sequence[str], checked: Sequence[str], *inputs: Any
) -> tuple[bool, list[Fingerprint]]:
    """Whether this worker sees the paths `visible`; if so, the fingerprints of `checked`."""
    sees = all(map(os.path.exists, visible))
    return sees, [fingerprint(path) for path in checked] if sees else []
