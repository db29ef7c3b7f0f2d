"""Workers write their pieces to safetensors files, and read any box back, so all must see the same file system."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from onemesh.comm.communicator import Communicator
from onemesh.errors import InputError
from onemesh.layout import spans
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import Box
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import PerRank
from onemesh.runtime.protocol.packing import put, take
from onemesh.tensors import spmd
from onemesh.torch_compat import allocations

_BLOCK = 1 << 22


class Scale(NamedTuple):
    """A stored tensor that has one factor for each block of another."""

    file: str
    key: str
    block: tuple[int, ...]


class Source(NamedTuple):
    """One stored piece of a tensor."""

    file: str
    key: str
    box: Box
    scale: Scale | None = None  # only where the piece is the whole tensor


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
    try:
        save_file(stored, path)
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise OSError(int(code[1]), os.strerror(int(code[1])), path) if code else error from None
    # The library's temporary file is private. The folder has what the controller's umask allows.
    os.chmod(path, os.stat(os.path.dirname(path)).st_mode & 0o666)
    sync(path)
    return fingerprint(path)


def read(box: Box, dtype: torch.dtype, sources: Sequence[Source], device: torch.device) -> torch.Tensor:
    """Files are mapped, so only the parts that the box overlaps are read."""
    result = torch.empty(spans.box_shape(box), dtype=dtype, device=device)
    with allocations.unwatched():
        for source in sources:
            _read_into(result, box, source)
    return result


def _read_into(result: torch.Tensor, box: Box, source: Source) -> None:
    common = [spans.overlap(held, wanted) for held, wanted in zip(source.box, box)]
    if all(held for held, _ in common):
        stored = _mapped(source.file, source.key)
        # As pairs of reals: in the file they may not be aligned as complex numbers must be.
        target = torch.view_as_real(result) if stored.ndim > len(box) else result
        there, here = (tuple(pair[side] for pair in common) for side in (0, 1))
        values = take(stored, there)
        if source.scale:
            values = values.float() * _factors(source.scale, stored.shape, there)
        put(target, here, values)


def _mapped(path: str, key: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _factors(scale: Scale, shape: Sequence[int], box: Box) -> torch.Tensor:
    """The factor of each element of a box."""
    factors = _mapped(scale.file, scale.key).float()
    factors = factors.reshape([-(-size // block) for size, block in zip(shape, scale.block)])
    for dim, (span, block) in enumerate(zip(box, scale.block)):
        if factors.shape[dim] > 1:
            indices = torch.cat([torch.arange(start, stop, device="cpu") for start, stop in span])
            factors = factors.index_select(dim, indices // block)
    return factors


def write_task(
    comm: Communicator, path: str, pieces: Mapping[str, torch.Tensor], mine: Sequence[str], background: bool
) -> object:
    """A future of the file's fingerprint, or of the error. It is None where there is nothing to write."""
    own = {key: pieces[key].to("cpu", copy=True) if background else pieces[key] for key in mine}

    def run() -> Fingerprint | Exception | None:
        try:
            return write(path, {key: piece.cpu() for key, piece in own.items()}) if own else None
        except Exception as error:
            return error if isinstance(error, OSError) else RuntimeError(f"{path} was not written: {error}")

    thread = ThreadPoolExecutor(1, "onemesh-save")
    future = thread.submit(run)
    thread.shutdown(wait=not background)
    return future


def read_task(
    comm: Communicator, box: Box, dtype: torch.dtype, sources: Sequence[Source]
) -> list[torch.Tensor]:
    return [read(box, dtype, sources, comm.device)]


def look_task(
    comm: Communicator, visible: Sequence[str], checked: Sequence[str], *inputs: torch.Tensor
) -> tuple[bool, list[Fingerprint]]:
    """Whether this worker sees the paths `visible`; if so, the fingerprints of `checked`."""
    sees = all(map(os.path.exists, visible))
    return sees, [fingerprint(path) for path in checked] if sees else []


def require_visible(
    mesh: DeviceMesh, visible: Sequence[str], checked: Sequence[str] = ()
) -> dict[str, Fingerprint]:
    """Make sure that every worker sees the paths `visible`. They share the work of reading `checked`."""
    shares = [checked[rank :: mesh.size] for rank in range(mesh.size)]
    replies = spmd.collect(look_task, mesh, visible, PerRank(shares)).result()
    for worker, (sees, _) in zip(mesh.workers, replies):
        if not sees:
            raise not_visible(f"Worker {worker} on {current_pool().host(worker)}", visible[0])
    return {path: mark for share, (_, marks) in zip(shares, replies) for path, mark in zip(share, marks)}


def not_visible(who: str, path: str) -> InputError:
    return InputError(
        f"{who} cannot see {path}: a checkpoint needs a shared file system, at one path on all hosts."
    )
