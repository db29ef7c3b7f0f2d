"""Ordinary safetensors files, which hold whole tensors: reading a module's weights, and exporting them."""

import json
import os
import secrets
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from onemesh.checkpoint.index import Fill, Stored
from onemesh.checkpoint.piece_files import Source, sync
from onemesh.checkpoint.trees import inside
from onemesh.errors import InputError
from onemesh.layout.spans import whole_box
from onemesh.runtime.protocol.packing import pack
from onemesh.tensors.tensor import Tensor


def files_at(path: Path) -> list[str]:
    return [str(path)] if path.is_file() else sorted(map(str, path.glob("*.safetensors")))


def _tensors_of(state: object, where: str = "") -> dict[str, torch.Tensor]:
    """By dotted name. A module that is a dict's only entry goes without the prefix."""
    if isinstance(state, torch.Tensor):
        return {where: state}
    if isinstance(state, nn.Module):
        state = state.state_dict(keep_vars=True)
    elif not isinstance(state, Mapping):
        raise TypeError(
            f"{where or 'The state'} is a {type(state).__name__}: a safetensors file holds only modules and tensors."
        )
    elif not where and len(state) == 1 and isinstance(only := next(iter(state.values())), nn.Module):
        return _tensors_of(only)
    return {
        name: t for key, item in state.items() for name, t in _tensors_of(item, inside(where, key)).items()
    }


def _contents(files: Sequence[str]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 - it is no dict
                    if key in stored:
                        raise InputError(
                            f"{key} is in both {stored[key].sources[0].file} and {path}: name one file."
                        )
                    mapped = file.get_tensor(key)
                    source = Source(path, key, whole_box(mapped.shape))
                    stored[key] = Stored(tuple(mapped.shape), mapped.dtype, (source,))
        except SafetensorError as error:
            raise InputError(f"{path} is damaged, or is no safetensors file: {error}") from None
    return stored


def fills_for(state: object, files: Sequence[str]) -> list[Fill]:
    """Such files leave out tied names, and may be of the model without its head. Floats are converted."""
    stored = _contents(files)
    names: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in _tensors_of(state).items():
        names.setdefault(id(tensor), (tensor, []))[1].append(name)
    fills = []
    for tensor, own in names.values():
        key = next((key for key in (*own, *(name.partition(".")[2] for name in own)) if key in stored), None)
        if key is None:
            raise InputError(f"{files[0]} does not match the state: it has no {own[0]}.")
        found = stored[key]
        both_float = found.dtype.is_floating_point and tensor.is_floating_point()
        if found.shape != tensor.shape or not (found.dtype == tensor.dtype or both_float):
            wanted = f"{own[0]} is {tuple(tensor.shape)} {tensor.dtype}"
            raise InputError(
                f"{files[0]} does not match the state: {wanted}, but there {found.shape} {found.dtype}."
            )
        if tensor.is_meta:
            raise InputError(f"{own[0]} is on the meta device: call om.parallelize before om.load.")
        fills.append((tensor, found))
    return fills


def export(state: object, path: str | os.PathLike[str]) -> None:
    """Write a module, or a dict of modules and tensors, as one ordinary safetensors file.

    Tensors are fetched one at a time, so the whole may be larger than this process's memory.
    """
    # Wider elements first keep every tensor aligned.
    tensors = dict(sorted(_tensors_of(state).items(), key=lambda item: -item[1].element_size()))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        code = _code(tensor.dtype, name)
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    draft = Path(f"{os.fspath(path)}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for tensor in tensors.values():
                file.write(pack(tensor.to_torch() if isinstance(tensor, Tensor) else tensor).data)
        sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _code(dtype: torch.dtype, name: str) -> str:
    """The library's own name for a dtype."""
    try:
        sample = save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    except (KeyError, SafetensorError):
        raise TypeError(f"{name} is {dtype}, which a safetensors file cannot hold.") from None
    return json.loads(sample[8 : 8 + struct.unpack("<Q", sample[:8])[0]])["x"]["dtype"]
