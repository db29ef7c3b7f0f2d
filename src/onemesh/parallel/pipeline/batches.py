"""Finds the tensors in a batch, whatever containers it comes in, and makes copies of it with other tensors."""

import contextlib
import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

_CONTAINERS = (Mapping, list, tuple, deque, SimpleNamespace)


def tensors_in(batch: object) -> list[torch.Tensor]:
    """Each one once."""
    found: dict[int, torch.Tensor] = {}
    with_tensors(batch, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def with_tensors(batch: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The batch with `convert` applied to each tensor. A container in which nothing changes is not copied."""
    seen: dict[int, tuple[object, object]] = {}  # by id: an object, which must not go meanwhile, and its copy

    def visit(item: Any) -> Any:
        if id(item) not in seen:
            seen[id(item)] = item, item  # It may contain itself.
            if isinstance(item, torch.Tensor):
                seen[id(item)] = item, convert(item)
            elif _is_container(item):
                seen[id(item)] = item, _rebuilt(item, visit)
        return seen[id(item)][1]

    try:
        return visit(batch)
    finally:
        seen.clear()  # `visit` refers to itself, so the tensors would wait for the collector.


def _is_container(item: object) -> bool:
    is_record = dataclasses.is_dataclass(item) and not isinstance(item, type | torch.nn.Module)
    return is_record or isinstance(item, _CONTAINERS)


def _rebuilt(container: Any, visit: Callable[[object], object]) -> object:
    def changed(old: Mapping[Any, object]) -> dict[Any, object]:
        return {key: new for key, item in old.items() if (new := visit(item)) is not item}

    attributes = changed(_attributes(container))
    if isinstance(container, list | tuple | deque):
        items = changed(dict(enumerate(container)))
    else:
        # Other mappings, such as a `UserDict`, mostly keep their items in an attribute.
        has_own = isinstance(container, dict) or (isinstance(container, Mapping) and not attributes)
        items = changed(container) if has_own else {}
    if not items and not attributes:
        return container
    if isinstance(container, tuple):
        values = [items.get(place, item) for place, item in enumerate(container)]
        result = getattr(type(container), "_make", type(container))(values)
    elif items and not isinstance(container, dict | list | deque):
        result = type(container)({**container, **items})
    else:
        result = _copy(container)
        for key, item in items.items():
            result[key] = item
    for name, item in attributes.items():
        object.__setattr__(result, name, item)  # also for a frozen dataclass
    return result


def _attributes(container: Any) -> dict[str, object]:
    fields = dataclasses.fields(container) if dataclasses.is_dataclass(container) else ()
    attributes = {field.name: getattr(container, field.name, None) for field in fields}
    with contextlib.suppress(AttributeError):
        attributes |= object.__getattribute__(container, "__dict__")
    return attributes


def _copy(container: Any) -> Any:
    try:
        return copy.copy(container)
    except KeyError:  # from a dict whose `__getattr__` is its `__getitem__`
        return type(container)(container)
