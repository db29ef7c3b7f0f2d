"""`om.save`: workers write their pieces into a new folder, and then the index is switched to it."""

import contextlib
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from onemesh.checkpoint import index, piece_files, trees
from onemesh.checkpoint.index import Index, Stored
from onemesh.checkpoint.piece_files import Fingerprint, Source
from onemesh.errors import InputError
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import Box, whole_box
from onemesh.runtime.controller.answers import Future
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import PerRank
from onemesh.tensors import spmd
from onemesh.tensors.storage import fully_reduced
from onemesh.tensors.tensor import Tensor, layout_of

_under_way: dict[Path, Future[None]] = {}  # the last save in the background, by folder


def save(state: object, path: str | os.PathLike[str], *, background: bool = False) -> Future[None] | None:
    """Write a dict of modules, optimizers, tensors and plain values to the folder `path`, with the random state.

    The checkpoint that was there stays whole until the new one is. With `background`, the state is copied, and
    written while the program goes on. The result is then a future.
    """
    if not (isinstance(state, Mapping) or trees.is_stateful(state)):
        raise TypeError(
            f"save takes a dict of modules, optimizers, tensors and plain values, not {type(state).__name__}."
        )
    tensors = _Tensors()
    tree = trees.encoded(state, "", tensors.store)
    random = trees.encoded(trees.random_state(), "random", tensors.store)
    folder = Path(path).expanduser().absolute()
    wait_for(folder)
    fresh = _fresh_folder(folder)
    with _removed_on_failure(fresh):
        pieces = _Pieces(tensors.by_key, fresh, background)

    def finish() -> None:
        with _removed_on_failure(fresh):
            index.write_draft(folder, Index(tree, random, pieces.stored, pieces.written()), fresh)
        index.switch(folder, fresh)
        _remove_pieces(folder, but={fresh.name})

    if background:
        return _in_background(finish, folder)
    finish()
    return None


def wait_for(folder: Path) -> None:
    """For a save to this folder that is under way."""
    if future := _under_way.get(folder):
        future.exception()


def _in_background(finish: Callable[[], None], folder: Path) -> Future[None]:
    future = _under_way[folder] = Future[None]()
    waiting = current_pool().in_background

    def run() -> None:
        try:
            finish()
            future.set_result(None)
        except Exception as error:
            print(f"onemesh: the checkpoint {folder} was not saved: {error}", file=sys.stderr)
            future.set_exception(error)

    waiting[:] = [*(other for other in waiting if not other.done()), future]
    threading.Thread(target=run, name="onemesh-save").start()
    return future


class _Tensors:
    """Tied weights are stored once."""

    def __init__(self) -> None:
        self.by_key: dict[str, torch.Tensor] = {}
        self._keys: dict[object, str] = {}

    def store(self, tensor: torch.Tensor, where: str) -> str:
        if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"{where} is a meta, sparse or quantized tensor, which a checkpoint cannot hold.")
        if isinstance(tensor, Tensor):
            same: object = tensor._node
        else:
            same = (
                tensor.data_ptr(),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                tensor.is_conj(),
                tensor.is_neg(),
            )
        if same not in self._keys:
            taken = where in self.by_key or where == "__metadata__"
            self._keys[same] = f"{where}#{len(self.by_key)}" if taken else where
            self.by_key[self._keys[same]] = tensor.detach()
        return self._keys[same]


def _fresh_folder(folder: Path) -> Path:
    if folder.is_file():
        raise InputError(f"{folder} is a file, but a checkpoint is a folder.")
    if not (folder / index.NAME).exists():
        _remove_pieces(folder, but=set())
    elif not any(map(index.FOLDER.fullmatch, os.listdir(folder))):
        index.read_document(folder)  # Refuses to replace another program's file.
    else:
        # What a killed save has left may be why the disk is full. Under a damaged index, all stays.
        with contextlib.suppress(InputError):
            _remove_pieces(folder, but={Path(file).parent.name for file in index.read_index(folder).files})
    (fresh := folder / f"pieces-{secrets.token_hex(8)}").mkdir(parents=True)
    return fresh


def _remove_pieces(folder: Path, but: set[str]) -> None:
    for old in folder.iterdir() if folder.is_dir() else ():
        if old.name not in but and index.FOLDER.fullmatch(old.name):
            shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def _removed_on_failure(fresh: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        shutil.rmtree(fresh, ignore_errors=True)
        if isinstance(error, OSError) and error.errno:
            cause = (
                f"The checkpoint could not be written ({os.strerror(error.errno)}), and the last one stays"
            )
            raise OSError(error.errno, cause, str(fresh.parent)) from None
        raise


class _Pieces:
    """Workers have begun to write theirs when this has been made."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], folder: Path, background: bool) -> None:
        by_mesh: dict[DeviceMesh, dict[str, Tensor]] = {}
        self._plain, self._own = dict[str, torch.Tensor](), str(folder / "controller.safetensors")
        for key, tensor in tensors.items():
            if isinstance(tensor, Tensor):
                by_mesh.setdefault(tensor.device_mesh, {})[key] = tensor
            else:
                self._plain[key] = tensor.clone() if background else tensor
        for mesh in () if background else by_mesh:  # To ask would wait for all work so far.
            piece_files.require_visible(mesh, [str(folder)])
        sources = {key: [Source(self._own, key, whole_box(x.shape))] for key, x in self._plain.items()}
        self._writing: list[tuple[DeviceMesh, list[str], Future[list[Any]]]] = []
        for number, (mesh, held) in enumerate(by_mesh.items()):
            paths = [str(folder / f"mesh-{number}-worker-{worker}.safetensors") for worker in mesh.workers]
            shares = _shares(held, mesh.size)
            sources.update({key: [] for key in held})
            for rank, share in enumerate(shares):
                for key in share:
                    sources[key].append(Source(paths[rank], key, layout_of(held[key]).box(rank)))
            kept = spmd.keep(piece_files.write_task, mesh, PerRank(paths), held, PerRank(shares), background)
            self._writing.append((mesh, paths, kept.pool.ask(mesh.workers, "outcome", kept.handle)))
        self._pool = current_pool() if by_mesh else None
        self.stored = {
            key: Stored(tuple(x.shape), x.dtype, tuple(sources[key])) for key, x in tensors.items()
        }

    def written(self) -> dict[str, Fingerprint]:
        try:
            files = {self._own: piece_files.write(self._own, self._plain)}
        finally:  # No worker may still be writing when the folder is removed.
            for _, _, future in self._writing:
                future.exception()
        for mesh, paths, future in self._writing:
            for worker, path, outcome in zip(mesh.workers, paths, future.result()):
                if isinstance(outcome, FileNotFoundError) and self._pool:
                    raise piece_files.not_visible(f"Worker {worker} on {self._pool.host(worker)}", path)
                if isinstance(outcome, Exception):
                    raise outcome
                files |= {path: outcome} if outcome else {}
        if missing := [path for path in files if not os.path.exists(path)]:
            raise piece_files.not_visible("The controller", missing[0])
        return files


def _shares(tensors: Mapping[str, Tensor], size: int) -> list[list[str]]:
    """What each rank writes. Of the ranks that hold one box, the one with the least to write takes it."""
    shares: list[list[str]] = [[] for _ in range(size)]
    loads = [0] * size
    for key, tensor in tensors.items():
        layout = fully_reduced(tensor._node).spec.layout
        holders: dict[Box, list[int]] = {}
        for rank, box in enumerate(layout.boxes):
            if all(box):
                holders.setdefault(box, []).append(rank)
        for ranks in holders.values():
            rank = min(ranks, key=loads.__getitem__)
            shares[rank].append(key)
            loads[rank] += torch.Size(layout.local_shapes[rank]).numel() * tensor.element_size()
    return shares
