"""A checkpoint's index. Replacing this one file is what makes a save take effect."""

import json
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onemesh.checkpoint.piece_files import Fingerprint, Source, sync
from onemesh.errors import InputError

NAME = "index.json"
FORMAT = "onemesh checkpoint"
VERSION = 1
FOLDER = re.compile(r"pieces-[0-9a-f]{16}")
_FILE = re.compile(FOLDER.pattern + r"/[\w-]+\.safetensors")


@dataclass(frozen=True)
class Stored:
    """A tensor on the disk."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Index:
    state: object  # see `trees`
    random: object
    tensors: dict[str, Stored]
    files: dict[str, Fingerprint]  # by absolute path


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write_draft(folder: Path, index: Index, scratch: Path) -> None:
    def relative(path: str) -> str:
        return Path(path).relative_to(folder).as_posix()

    content = {
        "state": index.state,
        "random": index.random,
        "tensors": {
            key: {
                "shape": stored.shape,
                "dtype": str(stored.dtype).removeprefix("torch."),
                "pieces": [{"file": relative(source.file), "box": source.box} for source in stored.sources],
            }
            for key, stored in index.tensors.items()
        },
        "files": {relative(path): mark._asdict() for path, mark in index.files.items()},
    }
    draft = scratch / NAME
    header = {"format": FORMAT, "version": VERSION, "crc32": _checksum(content)}
    draft.write_text(json.dumps({**header, **content}))
    for path in (draft, scratch, folder):
        sync(path)


def switch(folder: Path, scratch: Path) -> None:
    os.replace(scratch / NAME, folder / NAME)
    sync(folder)


def read_document(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not the index of an onemesh checkpoint.")
    return document


def read_index(folder: Path) -> Index:
    path, document = folder / NAME, read_document(folder)
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, which is newer than {VERSION}: upgrade onemesh."
        )
    content = {key: document.get(key) for key in ("state", "random", "tensors", "files")}
    if version != VERSION or _checksum(content) != document.get("crc32"):
        raise InputError(f"{path} is damaged: its version or its checksum is wrong.")

    def located(name: str) -> str:
        if not _FILE.fullmatch(name):
            raise InputError(
                f"{path} is damaged: it names a file {name!r}, which is no part of a checkpoint."
            )
        return str(folder / name)

    tensors = {
        key: Stored(
            tuple(entry["shape"]),
            dtype_named(entry["dtype"]),
            tuple(
                Source(located(p["file"]), key, tuple(tuple(map(tuple, span)) for span in p["box"]))
                for p in entry["pieces"]
            ),
        )
        for key, entry in document["tensors"].items()
    }
    files = {located(name): Fingerprint(**mark) for name, mark in document["files"].items()}
    return Index(document["state"], document["random"], tensors, files)


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise InputError(f"The checkpoint has a dtype {name!r}, which this torch does not know.")
    return dtype
