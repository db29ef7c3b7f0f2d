"""`om.export`: an ordinary safetensors file, which holds whole tensors."""

import json
import os
import secrets
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import nn

from onemesh.checkpoint.folders import VERSIONS
from onemesh.checkpoint.piece_files import sync
from onemesh.checkpoint.trees import inside
from onemesh.runtime.protocol.packing import pack
from onemesh.tensors.tensor import Tensor
from onemesh.torch_compat import internals

_BLOCK_BYTES = 8 << 20


def parts_of(state: object, where: str = "") -> dict[str, nn.Module | torch.Tensor]:
    """By dotted name. A module that is a dict's only entry goes without the prefix."""
    if isinstance(state, torch.Tensor | nn.Module):
        return {where: state}
    if not isinstance(state, Mapping):
        raise TypeError(
            f"{where or 'The state'} is a {type(state).__name__}: a safetensors file holds only modules and tensors."
        )
    if not where and len(state) == 1 and isinstance(only := next(iter(state.values())), nn.Module):
        return {"": only}
    return {name: t for key, item in state.items() for name, t in parts_of(item, inside(where, key)).items()}


def _contents(state: object) -> tuple[dict[str, torch.Tensor], dict[str, object]]:
    """The tensors, and the modules' versions, which a module may need to read its own keys rightly."""
    tensors: dict[str, torch.Tensor] = {}
    versions: dict[str, object] = {}
    for where, part in parts_of(state).items():
        entries = part.state_dict(keep_vars=True) if isinstance(part, nn.Module) else part
        tensors.update({k: t for k, t in parts_of(entries, where).items() if isinstance(t, torch.Tensor)})
        for path, entry in (internals.state_metadata(entries) or {}).items():
            plain = {key: item for key, item in entry.items() if isinstance(item, int | float | str)}
            versions[inside(where, path) if path else where] = plain
    return tensors, versions


def export(state: object, path: str | os.PathLike[str]) -> None:
    """Write a module, or a dict of modules and tensors, as one ordinary safetensors file.

    Tensors are fetched a block at a time, so even one may be larger than this process's memory.
    """
    tensors, versions = _contents(state)
    # Wider elements first keep every tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    header: dict[str, object] = {"__metadata__": {"format": "pt", VERSIONS: json.dumps(versions)}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        code = _code(tensor.dtype, name)
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path = Path(path).expanduser()
    draft = Path(f"{path}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for tensor in tensors.values():
                for block in _blocks(tensor.detach()):
                    file.write(pack(block.to_torch() if isinstance(block, Tensor) else block).data)
        sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _blocks(x: torch.Tensor) -> Iterator[torch.Tensor]:
    """In the file's order."""
    if x.nbytes <= _BLOCK_BYTES:
        yield x
        return
    dim = next(dim for dim, size in enumerate(x.shape) if size > 1)
    size = x.shape[dim]
    rows = max(1, _BLOCK_BYTES * size // x.nbytes)
    for start in range(0, size, rows):
        yield from _blocks(x.narrow(dim, start, min(rows, size - start)))


def _code(dtype: torch.dtype, name: str) -> str:
    """The library's own name for a dtype."""
    try:
        sample = save({"x": torch.empty(1, dtype=dtype, device="cpu")})
    except (KeyError, SafetensorError):
        raise TypeError(f"{name} is {dtype}, which a safetensors file cannot hold.") from None
    return json.loads(sample[8 : 8 + struct.unpack("<Q", sample[:8])[0]])["x"]["dtype"]
