"""A checkpoint's state as a JSON tree, with no pickle. What JSON lacks is an object whose key names the kind."""

import math
import random
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch

from onemesh.checkpoint.index import dtype_named
from onemesh.torch_compat import internals

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, object]: ...
    def load_state_dict(self, state: Mapping[str, object], /) -> object: ...


def encoded(value: object, where: str, store: Callable[[torch.Tensor, str], str]) -> object:
    """`store(tensor, where)` gives the key of a tensor's data."""
    if isinstance(value, np.generic):
        if value.dtype.kind in "biufc" and value.dtype.char not in "gG":
            return {"array": store(torch.from_numpy(np.array(value)), where), "metadata": "scalar"}
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": store(value, where)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": store(torch.from_numpy(value.copy()), where)}
    if isinstance(value, torch.optim.Optimizer):
        shapes = [[list(p.shape) for p in group["params"]] for group in value.param_groups]
        return {"optimizer": [type(value).__name__, shapes, encoded(value.state_dict(), where, store)]}
    if isinstance(value, torch.Generator):
        return {"generator": store(value.get_state(), where)}
    if is_stateful(value):
        return encoded(value.state_dict(), where, store)
    if isinstance(value, Mapping):
        pairs = [[encoded(k, where, store), encoded(v, inside(where, k), store)] for k, v in value.items()]
        tree: dict[str, object] = {"counter" if isinstance(value, Counter) else "dict": pairs}
        if (metadata := internals.state_metadata(value)) is not None:
            tree["metadata"] = encoded(metadata, inside(where, "_metadata"), store)
        return tree
    if isinstance(value, list | tuple | set | frozenset):
        items = [encoded(item, inside(where, place), store) for place, item in enumerate(value)]
        if isinstance(value, tuple) and type(value) is not tuple:
            return {"tuple": items, "metadata": f"{type(value).__module__}:{type(value).__qualname__}"}
        return next(({name: items} for name, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
    for name, (kind, write, _) in _SIMPLE.items():
        if isinstance(value, kind):
            return {name: write(value)}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold: it takes tensors, plain values, "
        "and objects with state_dict and load_state_dict."
    )


_SIMPLE: dict[str, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (Path, str, Path),
    "dtype": (torch.dtype, lambda dtype: str(dtype).removeprefix("torch."), dtype_named),
}


def decoded(
    tree: object, read: Callable[[str], torch.Tensor], tensor: Callable[[str], object] | None = None
) -> Any:
    """`read(key)` gives a plain tensor. `tensor(key)`, if given, stands in for it where a tensor was saved."""
    if isinstance(tree, list):
        return [decoded(item, read, tensor) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = ((kind, content) for kind, content in tree.items() if kind != "metadata")
    if kind == "tensor":
        return (tensor or read)(content)
    if kind in ("array", "generator"):
        found = read(content).numpy() if kind == "array" else read(content)
        return found[()] if "metadata" in tree else found
    if kind == "optimizer":
        return decoded(content[2], read, tensor)
    if kind in ("dict", "counter"):
        items = dict(decoded(content, read, tensor))
        if "metadata" in tree:
            internals.set_state_metadata(items := OrderedDict(items), decoded(tree["metadata"], read))
        return Counter(items) if kind == "counter" else items
    if kind == "tuple" and "metadata" in tree:
        # Only a class that the program has already is used: a checkpoint makes it import nothing.
        module, _, name = str(tree["metadata"]).partition(":")
        return tuple_like(getattr(sys.modules.get(module), name, tuple), decoded(content, read, tensor))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decoded(content, read, tensor))
    return _SIMPLE[kind][2](content)


def tuple_like(kind: Any, items: Sequence[Any]) -> tuple[object, ...]:
    """A named tuple or a `torch.Size`, if `kind` is one and the items fit it."""
    if kind is torch.Size and all(type(item) is int for item in items):
        return kind(items)
    is_named = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
    return kind._make(items) if is_named and len(kind._fields) == len(items) else tuple(items)


def refill(container: Any, contents: Any) -> None:
    """For a mapping, a list, a deque or a set. A `Counter` would add up what `update` gives it."""
    container.clear()
    if isinstance(container, MutableMapping):
        for key, item in contents.items():
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def is_stateful(value: object) -> TypeGuard[Stateful]:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def inside(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


def random_state() -> dict[str, object]:
    """torch's generator gives every random op its key. Data is often shuffled by the other two."""
    return {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}


def set_random_state(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
