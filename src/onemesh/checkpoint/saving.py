"""`om.save`: workers write their pieces into a new folder, and then the index is switched to it."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from onemesh.checkpoint import index, piece_files, trees
from onemesh.checkpoint.index import Index, Stored
from onemesh.checkpoint.piece_files import Fingerprint, Source
from onemesh.errors import InputError
from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import Box, whole_box
from onemesh.runtime.protocol.commands import PerRank
from onemesh.tensors import spmd
from onemesh.tensors.storage import fully_reduced
from onemesh.tensors.tensor import Tensor, layout_of


def save(state: object, path: str | os.PathLike[str]) -> None:
    """Write a dict of modules, optimizers, tensors and plain values to the folder `path`, with the random state.

    The checkpoint that was there stays whole until the new one is.
    """
    tensors: dict[str, torch.Tensor] = {}
    keys: dict[object, str] = {}

    def store(tensor: torch.Tensor, where: str) -> str:
        if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
            raise TypeError(f"{where} is a meta, sparse or quantized tensor, which a checkpoint cannot hold.")
        # Tied weights are stored once.
        same = (
            tensor._node
            if isinstance(tensor, Tensor)
            else (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj())
        )
        if same not in keys:
            taken = where in tensors or where == "__metadata__"
            keys[same] = f"{where}#{len(tensors)}" if taken else where
            tensors[keys[same]] = tensor.detach()
        return keys[same]

    if not (isinstance(state, Mapping) or trees.is_stateful(state)):
        raise TypeError(
            f"save takes a dict of modules, optimizers, tensors and plain values, not {type(state).__name__}."
        )
    tree, random = trees.encoded(state, "", store), trees.encoded(trees.random_state(), "random", store)
    folder = Path(path).absolute()
    if folder.is_file():
        raise InputError(f"{folder} is a file, but a checkpoint is a folder.")
    if (folder / index.NAME).exists() and not any(map(index.FOLDER.fullmatch, os.listdir(folder))):
        index.read_document(folder)  # Refuses to replace another program's file.
    fresh = folder / f"pieces-{secrets.token_hex(8)}"
    fresh.mkdir(parents=True)
    try:
        stored, files = _write(tensors, fresh)
    except BaseException:
        shutil.rmtree(fresh, ignore_errors=True)
        raise
    index.write_index(folder, Index(tree, random, stored, files), fresh)
    for old in folder.iterdir():
        if old != fresh and index.FOLDER.fullmatch(old.name):
            shutil.rmtree(old, ignore_errors=True)


def _write(
    tensors: Mapping[str, torch.Tensor], folder: Path
) -> tuple[dict[str, Stored], dict[str, Fingerprint]]:
    by_mesh: dict[DeviceMesh, dict[str, Tensor]] = {}
    plain = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            by_mesh.setdefault(tensor.device_mesh, {})[key] = tensor
        else:
            plain[key] = tensor
    for mesh in by_mesh:
        piece_files.require_visible(mesh, [str(folder)])
    own = str(folder / "controller.safetensors")
    sources = {key: [Source(own, key, whole_box(tensor.shape))] for key, tensor in plain.items()}
    writing = []
    for number, (mesh, held) in enumerate(by_mesh.items()):
        paths = [str(folder / f"mesh-{number}-worker-{worker}.safetensors") for worker in mesh.workers]
        shares = _shares(held, mesh.size)
        sources.update({key: [] for key in held})
        for rank, share in enumerate(shares):
            for key in share:
                sources[key].append(Source(paths[rank], key, layout_of(held[key]).box(rank)))
        arguments = (PerRank(paths), held, PerRank(shares))
        writing.append((paths, spmd.collect(piece_files.write_task, mesh, *arguments)))
    files = {own: piece_files.write(own, plain)}
    for paths, future in writing:
        files.update({path: mark for path, mark in zip(paths, future.result()) if mark})
    if missing := [path for path in files if not os.path.exists(path)]:
        raise piece_files.not_visible("The controller", missing[0])
    return {key: Stored(tuple(t.shape), t.dtype, tuple(sources[key])) for key, t in tensors.items()}, files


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
