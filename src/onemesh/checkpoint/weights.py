"""Loads modules and tensors from ordinary safetensors files, such as those of a Hugging Face model."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from onemesh.checkpoint import folders, pretrained, quantized
from onemesh.checkpoint.folders import Weights
from onemesh.checkpoint.modules import (
    Mismatch,
    Missing,
    Target,
    WrongShape,
    identity,
    load_tensor,
    meshes_of,
    split_over,
)
from onemesh.checkpoint.ordinary import parts_of
from onemesh.checkpoint.piece_files import require_visible
from onemesh.checkpoint.transaction import Transaction, Unread, all_or_nothing
from onemesh.checkpoint.trees import inside
from onemesh.errors import InputError
from onemesh.runtime.protocol.sites import user_site


def load_weights(state: object, path: Path) -> None:
    folder = path.parent if path.is_file() else path
    base = Weights({}, None) if path.name == folders.ADAPTER and path.is_file() else folders.weights_at(path)
    has_adapter = path in (folder, folder / folders.ADAPTER) and (folder / folders.ADAPTER).is_file()
    adapter = folders.read_file(folder / folders.ADAPTER) if has_adapter else Weights({}, None)
    try:
        parts = {
            where: Target(part, where) if isinstance(part, nn.Module) else part
            for where, part in parts_of(state).items()
        }
        for mesh in meshes_of([part.held if isinstance(part, Target) else part for part in parts.values()]):
            require_visible(mesh, base.files + adapter.files)
        with all_or_nothing() as transaction:
            loading = _Loading(transaction, folder)
            if base.tensors or not has_adapter:
                loading.base(parts, base)
            if has_adapter:
                loading.adapter(parts, adapter, alone=not base.tensors)
            parts.clear()  # A hook of `state_dict` may have made copies of the old weights.
            if loading.unused:
                loading.notes.append(f"nothing took {_listed(loading.unused)}")
            for note in loading.notes:
                warnings.warn_explicit(f"In loading {path}, {note}.", UserWarning, *user_site())
    except Missing as missing:
        raise InputError(f"{path} does not match the state: it has no {missing.name}.") from None
    except Mismatch as mismatch:
        raise InputError(f"{path} does not match the state: {mismatch}.") from mismatch.__cause__


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _with_first_name(saved: Mapping[str, Unread], wanted: Iterable[str]) -> dict[str, Unread]:
    """The file may be of one part of the state, such as a model without its head, and lack that part's name."""
    wanted, result = dict.fromkeys(wanted), dict(saved)
    for key in wanted:
        short = key.partition(".")[2]
        if key not in result and short in result and short not in wanted:
            result[key] = result.pop(short)
    return result


class _Loading:
    def __init__(self, transaction: Transaction, folder: Path) -> None:
        self.transaction, self.folder = transaction, folder
        self.unused: list[str] = []
        self.notes: list[str] = []

    def base(self, parts: Mapping[str, Target | torch.Tensor], weights: Weights) -> None:
        own: dict[str, object] = {}
        for where, part in parts.items():
            items = part.own.items() if isinstance(part, Target) else [("", part)]
            own.update({inside(where, key) if key else where: item for key, item in items})
        stored = weights.tensors
        # A model that is quantized itself takes the file as it is.
        kinds = {item.dtype for item in own.values() if isinstance(item, torch.Tensor)}
        models = [part.module for part in parts.values() if isinstance(part, Target)]
        if not any(map(quantized.is_fp8, kinds)) and not any(hasattr(m, "hf_quantizer") for m in models):
            config = folders.json_object(self.folder / folders.CONFIG).get("quantization_config")
            described = weights.versions is None and isinstance(config, dict)
            stored = quantized.with_scales(stored, config if described and config else {}, own)
        saved = {key: Unread.of(each) for key, each in stored.items()}
        if "" not in parts:
            saved = _with_first_name(saved, own)
        left = dict(saved)
        for where, part in parts.items():
            if isinstance(part, Target):
                prefix = f"{where}." if where else ""
                entries = {
                    key.removeprefix(prefix): left.pop(key) for key in list(left) if key.startswith(prefix)
                }
                versions = weights.versions and {
                    f"{path}.".removeprefix(prefix)[:-1]: entry
                    for path, entry in weights.versions.items()
                    if f"{path}.".startswith(prefix)
                }
                self._module(part, entries, versions)
            else:
                names = [where, *(key for key, item in own.items() if item is part)]
                if (key := next((name for name in names if name in saved), None)) is None:
                    raise Missing(where)
                quantized.require_convertible(saved[key].dtype, part.dtype, where)
                load_tensor(self.transaction, part, saved[key], where)
                left.pop(key, None)
        self.unused += left

    def _module(
        self, target: Target, saved: dict[str, Unread], versions: Mapping[str, object] | None
    ) -> None:
        found = pretrained.translated(target, saved, exported=versions is not None)
        entries = _with_first_name(found.entries, target.own)
        for group in target.tied():  # Such files leave out all but one name of a tied weight.
            if given := [key for key in group if key in entries]:
                if found.unties:
                    _require_equal(target, {key: entries[key] for key in given})
                entries.update({key: entries[given[-1]] for key in group if key not in given})
        for key, entry in entries.items():
            if isinstance(tensor := target.own.get(key), torch.Tensor) and not key.endswith("_extra_state"):
                quantized.require_convertible(entry.dtype, tensor.dtype, inside(target.where, key))
        base = [key for key in target.own if key not in found.new and key not in found.optional]
        optional = (
            {*found.new, *found.optional} if not entries.keys().isdisjoint(base or target.own) else set()
        )
        try:
            unused = target.load(self.transaction, entries, versions, optional)
        except WrongShape as error:
            if any(str(error).startswith(inside(target.where, key) + " ") for key in found.new):
                raise Mismatch(
                    f"{error}: to keep a head of another size, load into model.base_model"
                ) from None
            raise
        self.unused += [
            inside(target.where, found.origins.get(key, key))
            for key in unused
            if not any(re.search(pattern, key) for pattern in found.ignored)
        ]
        if new := [inside(target.where, key) for key in found.new if key not in entries]:
            self.notes.append(f"no values were found for {_listed(new)}, which stay as initialised")
        self.notes += found.warnings

    def adapter(self, parts: Mapping[str, Target | torch.Tensor], weights: Weights, alone: bool) -> None:
        targets = [part for part in parts.values() if isinstance(part, Target)]
        targets = [target for target in targets if pretrained.adapter_configs(target.module)]
        if len(targets) != 1:
            if alone:
                raise Mismatch(
                    "it is only an adapter: wrap the model with PEFT, and load its base weights first"
                )
            self.unused.append(f"the adapter in {folders.ADAPTER}")
            return
        (target,) = targets
        name, loader = pretrained.adapter_loader(
            target.module, folders.json_object(self.folder / folders.ADAPTER_CONFIG)
        )
        saved = {key: Unread.of(each) for key, each in weights.tensors.items()}
        # The base stays as it is, and so do other adapters, and what this one shares between its layers.
        parameters = {identity(parameter) for parameter in target.module.parameters()}
        shared = {key for group in target.tied() for key in group}
        optional = {
            key
            for key, item in target.own.items()
            if f".{name}." not in f"{key}."
            or key in shared
            or key.startswith("prompt_encoder.")
            or identity(item) not in parameters
        }
        unused = target.load(self.transaction, saved, None, optional, loader)
        if pretrained.adapter_configs(target.module)[name].is_prompt_learning:
            unused = [key for key in unused if key != "prompt_embeddings"]  # PEFT loads it by another way.
        self.unused += unused


def _require_equal(target: Target, tied: Mapping[str, Unread]) -> None:
    (name, first), *others = tied.items()
    layout = split_over(target.meshes[0], first.shape) if target.meshes else None
    dtype = target.own[name].dtype
    for key, other in others:
        if other is not first and not (
            other.shape == first.shape and torch.equal(first.read(layout, dtype), other.read(layout, dtype))
        ):
            raise Mismatch(f"{name} and {key} are tied, but differ in it: set tie_word_embeddings=False")
