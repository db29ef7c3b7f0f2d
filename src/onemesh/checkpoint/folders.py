"""Finds the safetensors files that hold a model's weights, in a folder or on the Hugging Face hub."""

import errno
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from onemesh.checkpoint.index import Stored
from onemesh.checkpoint.piece_files import Source
from onemesh.errors import InputError, first_line, require
from onemesh.layout.spans import whole_box

ADAPTER, ADAPTER_CONFIG, CONFIG = "adapter_model.safetensors", "adapter_config.json", "config.json"
VERSIONS = "onemesh_versions"  # the entry of a file's header in which `export` keeps the modules' versions

# As transformers and diffusers name a model's file or its shard index, with a variant such as fp16 or without.
_MAIN = re.compile(
    r"(?:model|diffusion_pytorch_model)(?:\.(?P<variant>\w+))?\.safetensors"
    r"(?P<index>\.index(?:\.(?P<shards>\w+))?\.json)?"
)
_PICKLED = re.compile(r".*model.*\.bin|.*\.(pt|pth|ckpt)")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.json)")
_HUB_SECONDS = 3


@dataclass(frozen=True)
class Weights:
    tensors: dict[str, Stored]
    versions: dict[str, Any] | None  # None unless `export` wrote the file

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(stored.sources[0].file for stored in self.tensors.values()))


def not_found(path: object, more: str = "") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"No checkpoint is here{more}", str(path))


def json_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        document = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is damaged: it is no JSON object.")
    return document


def read_file(path: Path) -> Weights:
    """Only the header is read: the rest is mapped."""
    tensors = {}
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 - it is no dict
                mapped = file.get_tensor(key)
                source = Source(str(path), key, whole_box(mapped.shape))
                tensors[key] = Stored(tuple(mapped.shape), mapped.dtype, (source,))
            return Weights(tensors, json.loads((file.metadata() or {}).get(VERSIONS, "null")))
    except (SafetensorError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no safetensors file: {error}") from None


def _shards(index: Path) -> dict[str, str]:
    """Each tensor's file."""
    shards = json_object(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise InputError(f"{index} is damaged: it has no weight_map from tensors to files.")
    for name in map(PurePosixPath, shards.values()):
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"{index} names {name}, which is outside its folder.")
    return shards


def _read_index(index: Path) -> Weights:
    shards, tensors = _shards(index), {}
    for name in dict.fromkeys(shards.values()):
        if not os.path.isfile(index.parent / name):
            raise InputError(f"{index} names the file {name!r}, which is missing.")
        held = read_file(index.parent / name).tensors
        tensors.update({key: stored for key, stored in held.items() if shards.get(key, name) == name})
    if lost := [key for key in shards if key not in tensors]:
        raise InputError(f"{index} says that {lost[0]} is in {shards[lost[0]]}, but it is not.")
    return Weights(tensors, None)


def _chosen(names: Collection[str], place: object) -> list[str]:
    """Of a folder's files, the one that `from_pretrained` opens; failing that, all that are no adapter."""
    found = [match for name in sorted(names) if (match := _MAIN.fullmatch(name))]
    usual = [match for match in found if not (match["variant"] or match["shards"])]
    if not usual and len({match["variant"] or match["shards"] for match in found}) > 1:
        raise InputError(f"{place} has several variants, {', '.join(m[0] for m in found)}: name one file.")
    if found:
        return [min(usual or found, key=lambda match: bool(match["index"]))[0]]
    indexes = sorted(name for name in names if name.endswith(".safetensors.index.json"))
    files = sorted(
        name for name in names if name.endswith(".safetensors") and name != ADAPTER and name[0] != "."
    )
    if not (indexes or files or ADAPTER in names):
        if "model_index.json" in names:
            raise InputError(
                f"{place} is a pipeline of several models: name the folder of one, such as unet."
            )
        if pickled := sorted(filter(_PICKLED.fullmatch, names)):
            raise _pickled(f"{place}/{pickled[0]}")
        raise not_found(place)
    return indexes or files


def _pickled(path: object) -> InputError:
    return InputError(
        f"{path} is a pickle, and om.load reads only safetensors files: convert it with save_pretrained, "
        "or use model.load_state_dict(torch.load(path, mmap=True))."
    )


def weights_at(path: Path) -> Weights:
    """Of a file, a shard index, or a folder. An adapter in a folder is left out."""
    if path.is_file():
        if _is_pickle(path):
            raise _pickled(path)
        return _read_index(path) if path.suffix == ".json" else read_file(path)
    names = os.listdir(path) if path.is_dir() else []
    parts = [weights_at(path / name) for name in _chosen(names, path)]
    tensors: dict[str, Stored] = {}
    for part in parts:
        for key, stored in part.tensors.items():
            if tensors.setdefault(key, stored) is not stored:
                files = f"{tensors[key].sources[0].file} and {stored.sources[0].file}"
                raise InputError(f"{key} is in both {files}: name one file.")
        taken = {Path(file).name for file in part.files}
        names = [name for name in names if name not in taken]
    # A folder that no library wrote may keep more of the model beside model.safetensors.
    if not any(name == CONFIG or name.endswith(".index.json") for name in names):
        for name in sorted(names):
            if name.endswith(".safetensors") and not name.startswith((".", "model", "adapter_model")):
                more = read_file(path / name).tensors
                tensors.update(more if tensors.keys().isdisjoint(more) else {})
    versions = [part.versions for part in parts if part.versions is not None]
    return Weights(tensors, {k: v for each in versions for k, v in each.items()} if versions else None)


def _is_pickle(path: Path) -> bool:
    """As `torch.save` writes one: in a zip file, or bare. A safetensors file has a brace after its first 8 bytes."""
    with open(path, "rb") as file:
        start = file.read(9)
    return start.startswith((b"PK\x03\x04", b"\x80")) and not start.endswith(b"{")


def is_hub_name(path: object, state: object) -> bool:
    """The hub is asked only for one model of Hugging Face's, by a string that does not begin with a local folder."""
    entries: Iterable[object] = state.values() if isinstance(state, Mapping) else [state]
    model, *others = list(entries) or [None]
    if not isinstance(path, str) or os.path.lexists(path) or others or not isinstance(model, nn.Module):
        return False
    models = [module for module in model.modules() if hasattr(module, "from_pretrained")]
    if any(path == getattr(module, "name_or_path", None) for module in models):
        return bool(_HUB_NAME.fullmatch(path if "/" in path else f"owner/{path}"))
    return bool(models and _HUB_NAME.fullmatch(path)) and not os.path.lexists(path.partition("/")[0])


def downloaded(name: str) -> Path:
    """The folder in the hub's cache. Only the files that a load reads are fetched."""
    hub = require("huggingface_hub", "models")
    try:
        listing = hub.model_info(name, timeout=_HUB_SECONDS)
    except Exception as error:  # Which errors a lost connection raises depends on the library's version.
        config = hub.try_to_load_from_cache(name, CONFIG) or hub.try_to_load_from_cache(name, ADAPTER_CONFIG)
        if isinstance(config, str):
            return Path(config).parent
        raise not_found(name, f", and the hub gave no model of this name ({first_line(error)})") from None
    names = [file.rfilename for file in listing.siblings if "/" not in file.rfilename]
    wanted = _chosen(names, name) + [file for file in (CONFIG, ADAPTER, ADAPTER_CONFIG) if file in names]
    folder = Path(hub.snapshot_download(name, allow_patterns=wanted))
    if shards := [
        s for file in wanted if file.endswith(".index.json") for s in _shards(folder / file).values()
    ]:
        folder = Path(hub.snapshot_download(name, allow_patterns=sorted({*wanted, *shards})))
    return folder
