"""What transformers, diffusers and PEFT do between a file's keys and a model's. None is imported unless in use."""

import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from onemesh.checkpoint.modules import Mismatch, Target, split_over
from onemesh.checkpoint.transaction import Unread
from onemesh.errors import first_line
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.tensors.tensor import redistributed

# Parts of a base model that only some tasks train, so that many checkpoints lack them.
_OF_A_TASK = re.compile(r"(^|\.)(pooler\.|mask(ed)?_\w+$)")
# Buffers that older releases of transformers saved, and that are now computed.
_ONCE_SAVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")
_SCALING = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern", "rank_pattern")


@dataclass
class Translation:
    """A file's tensors under a module's keys."""

    entries: dict[str, Unread]
    origins: dict[str, str] = field(default_factory=dict)  # the file's keys, where they differ
    new: list[str] = field(default_factory=list)  # keys that may be absent, which is reported
    optional: list[str] = field(default_factory=list)  # keys that may be absent without a word
    ignored: list[str] = field(default_factory=list)  # patterns of keys that may go unused without a word
    warnings: list[str] = field(default_factory=list)
    unties: bool = False  # whether `from_pretrained` would untie weights that differ in the file


def _pretrained_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost models of transformers, each with the prefix of its keys."""
    if isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _pretrained_models(child, f"{path}{name}.")


def _under_adapters(target: Target, prefix: str) -> tuple[dict[str, list[str]], list[str]]:
    """The module's keys for each key that the model at `prefix` had before PEFT changed it; and the adapters' keys."""
    wrappers = {
        name.replace("._checkpoint_wrapped_module", "")
        for name, module in target.module.named_modules(remove_duplicate=False)
        if hasattr(module, "adapter_layer_names")
    }
    names: dict[str, list[str]] = {}
    adapters = []
    for key in target.own:
        parts, kept, place = key.split("."), [], 0
        while place < len(parts):
            if ".".join(parts[:place]) not in wrappers:
                kept.append(parts[place])
            elif parts[place] == "modules_to_save":
                place += 1  # An adapter's own copy of a module starts from the module's weights.
            elif parts[place] not in ("base_layer", "original_module", "token_adapter"):
                break
            place += 1
        if place == len(parts) and (name := ".".join(kept)).startswith(prefix):
            names.setdefault(name.removeprefix(prefix), []).append(key)
        elif place < len(parts) or hasattr(type(target.module), "get_base_model"):
            adapters.append(key)
    return names, adapters


def translated(target: Target, saved: dict[str, Unread], exported: bool) -> Translation:
    """`exported` says that the keys are those of a model in memory, which need no conversion."""
    module, models = target.module, []
    if "transformers.modeling_utils" in sys.modules and find_spec("transformers.core_model_loading"):
        models = list(_pretrained_models(module))
    if len(models) == 1:
        prefix, model = models[0]
    else:
        prefix, model = "base_model.model." * hasattr(type(module), "get_base_model"), None
        if hasattr(type(module), "_fix_state_dict_keys_on_load"):  # diffusers' older names
            module._fix_state_dict_keys_on_load(saved := dict(saved))  # type: ignore[operator]
    names, adapters = _under_adapters(target, prefix)
    result = Translation({}, optional=adapters)
    if prefix and any(key.startswith(prefix) and key in target.own for key in saved):
        # The file is of the outer module, whose own layers may be named as the inner model's are.
        result.entries = {
            key: saved[key] for key in saved if key in target.own and not key.startswith(prefix)
        }
        saved = {key: saved[key] for key in saved if key not in result.entries}
    found = _converted(model, names, saved, exported) if model else {key: (key, saved[key]) for key in saved}
    for name, (origin, tensor) in found.items():
        for key in names.get(name) or [origin if origin in target.own or not model else prefix + name]:
            result.entries[key], result.origins[key] = tensor, origin
    if any(key not in result.entries for key in adapters):
        result.warnings += _check_adapters_can_stay(module)
    if model:
        base = "" if model.base_model is model else f"{model.base_model_prefix}."
        for name, keys in names.items():
            if any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ()):
                result.optional += keys
            elif not name.startswith(base) or _OF_A_TASK.search(name):
                result.new += keys
        result.ignored, result.unties = (
            [*(model._keys_to_ignore_on_load_unexpected or ()), *_ONCE_SAVED],
            True,
        )
    return result


def _converted(
    model: Any, names: Mapping[str, object], saved: Mapping[str, Unread], exported: bool
) -> dict[str, tuple[str, Unread]]:
    """Each tensor under the name that `from_pretrained` gives it, with a key of the file that it comes from."""
    core = import_module("transformers.core_model_loading")
    transforms = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found, conversions, latest = {}, {}, _Latest()
    for key in sorted(saved, key=core.dot_natural_key):
        name, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        unchanged, _ = core.rename_source_key(key, [], [], model.base_model_prefix, names)
        if (name not in names and key in names) or (exported and unchanged in names):
            name, pattern = unchanged, None
        if pattern is None or name not in names:
            # A second tensor for one name keeps a name of its own, under which it is reported as unused.
            found[f"{key}#" if name in found else name] = key, saved[key]
        else:
            if name not in conversions:
                conversions[name] = _Conversion(model, by_pattern[pattern], name, latest)
            conversions[name].inputs.append((key, pattern, saved[key]))
    for conversion in conversions.values():
        found.update({name: (conversion.inputs[0][0], each) for name, each in conversion.outputs().items()})
    return found


@dataclass
class _Latest:
    """The results of the conversion that ran last, so that one with many results runs once."""

    key: object = None
    results: dict[str, torch.Tensor] = field(default_factory=dict)


class _Conversion:
    """One of transformers' converters, with the tensors that it stacks, splits or permutes. The workers do that."""

    def __init__(self, model: Any, converter: Any, name: str, latest: _Latest) -> None:
        self.model, self.converter, self.name, self.latest = model, converter, name, latest
        self.inputs: list[tuple[str, str, Unread]] = []

    def outputs(self) -> dict[str, Unread]:
        try:
            results = self._run(lambda saved: torch.empty(saved.shape, dtype=saved.dtype, device="meta"))
        except Exception as error:
            raise Mismatch(f"transformers cannot make {self.name} from it: {first_line(error)}") from error
        return {
            name: Unread(tuple(t.shape), t.dtype, partial(self._read, name)) for name, t in results.items()
        }

    def _run(self, tensor_of: Callable[[Unread], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, saved in self.inputs:
            converter.add_tensor(self.name, key, pattern, partial(tensor_of, saved))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def _read(self, name: str, layout: Layout | None, dtype: torch.dtype) -> torch.Tensor:
        mesh, latest = layout.mesh if layout else None, self.latest
        if latest.key != (self.name, mesh, dtype) or name not in latest.results:
            latest.results = {}
            latest.key, latest.results = (self.name, mesh, dtype), self._run(partial(_input, mesh, dtype))
        result = latest.results.pop(name).to(dtype)
        return redistributed(result, layout) if layout else result


def _input(mesh: DeviceMesh | None, dtype: torch.dtype, saved: Unread) -> torch.Tensor:
    layout = split_over(mesh, saved.shape) if mesh else None
    return saved.read(layout, dtype if saved.dtype.is_floating_point else saved.dtype)


def adapter_configs(module: nn.Module) -> dict[str, Any]:
    return getattr(module, "peft_config", None) or {}


def _check_adapters_can_stay(module: nn.Module) -> list[str]:
    """Some adapters are computed from the weights that they were put on, or even change those."""
    cure = "load the weights before adding it"
    for name, config in adapter_configs(module).items():
        start = getattr(config, "init_lora_weights", True)
        if isinstance(start, str) and start not in ("gaussian", "orthogonal", "eva"):
            raise Mismatch(f"the adapter {name!r} was split off the earlier weights by {start}: {cure}")
        if getattr(config, "use_dora", False) or getattr(config, "trainable_token_indices", None):
            return [f"the adapter {name!r} was initialised from the earlier weights: {cure}, or load it too"]
    return []


def adapter_loader(module: Any, saved_config: Mapping[str, Any]) -> tuple[str, Callable[[Any], object]]:
    """The name of the active adapter, and PEFT's function that loads it."""
    configs = adapter_configs(module)
    active = getattr(module, "active_adapters", list(configs))
    names = active() if callable(active) else active
    if len(names) != 1:
        raise Mismatch(f"it is one adapter, but {len(names)} are active: choose one with set_adapter")
    for option in _SCALING:
        wanted = getattr(configs[names[0]], option, None)
        if (saved_config.get(option, wanted) or None) != (wanted or None):
            raise Mismatch(f"the adapter has {option}={wanted}, but was saved with {saved_config[option]}")
    return names[0], partial(import_module("peft").set_peft_model_state_dict, module, adapter_name=names[0])
