"""Finds the tensors in whatever a module is called with, and puts others in their places.

`Contents` changes a list, dict or record in place, so that what `forward` adds to it reaches the caller.
`with_tensors` copies it. Both rebuild a tuple.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

# Deep enough for any batch, and no further into the rest of the program.
_MOST_LEVELS = 8
_ATOMS = frozenset((type(None), bool, int, float, str))


def _attributes(record: object) -> list[tuple[str, object]]:
    members = (pair for kind in type(record).__mro__ for pair in vars(kind).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    named = [(name, getattr(record, name, None)) for name in slots if not name.startswith("__")]
    return [*getattr(record, "__dict__", {}).items(), *named]


def _items(container: object) -> Iterable[tuple[Any, object]]:
    if isinstance(container, dict):
        return list(container.items())
    return (
        list(enumerate(container)) if isinstance(container, tuple | list | deque) else _attributes(container)
    )


def _is_container(thing: object, any_object: bool) -> bool:
    if isinstance(thing, tuple | list | dict | deque | Mapping | SimpleNamespace):
        return True
    if isinstance(thing, type | nn.Module | ModuleType):
        return False
    return dataclasses.is_dataclass(thing) or (any_object and not callable(thing))


class Contents:
    """`tensors` are those in `arguments`, each once. With `any_object`, all objects' attributes are searched."""

    def __init__(self, arguments: object, any_object: bool = False) -> None:
        self._arguments = arguments
        self._tensors: dict[int, torch.Tensor] = {}
        self._seen: set[int] = set()
        self._mutable: list[Any] = []  # those that hold tensors, directly or in tuples
        self._search(arguments, any_object, _MOST_LEVELS)
        self.tensors = list(self._tensors.values())

    def _search(self, thing: object, any_object: bool, levels: int) -> bool:
        """Says whether replacing a tensor may replace `thing` itself."""
        if isinstance(thing, torch.Tensor):
            self._tensors[id(thing)] = thing
            return True
        if not levels or id(thing) in self._seen or not _is_container(thing, any_object):
            return False
        if not isinstance(thing, tuple):
            self._seen.add(id(thing))
        items = [item for _, item in _items(thing) if type(item) not in _ATOMS]
        holds = any([self._search(item, any_object, levels - 1) for item in items])  # noqa: C419
        if holds and not isinstance(thing, tuple):
            self._mutable.append(thing)
            return False
        return holds

    def replace(self, others: Mapping[int, torch.Tensor]) -> Any:
        """Put `others[id(tensor)]` wherever a tensor is now, and give the arguments."""
        for container in self._mutable:
            for key, item in _items(container):
                if (other := _replaced(item, others)) is not item:
                    _put(container, key, other)
        return _replaced(self._arguments, others)

    def mutable_but(self, own: object) -> bool:
        """Whether tensors lie in any list, dict or record other than `own`."""
        return any(container is not own for container in self._mutable)


def _replaced(thing: object, others: Mapping[int, torch.Tensor]) -> object:
    if not isinstance(thing, tuple):
        return others.get(id(thing), thing)
    items = [_replaced(item, others) for item in thing]
    if all(new is old for new, old in zip(items, thing)):
        return thing
    return _tuple_like(thing, items)


def _tuple_like(old: tuple[object, ...], items: list[object]) -> tuple[object, ...]:
    if hasattr(old, "n_fields"):  # such as the result of `torch.max`
        return type(old)(items)
    new = tuple.__new__(type(old), items)
    getattr(new, "__dict__", {}).update(getattr(old, "__dict__", {}))
    return new


def with_tensors(arguments: object, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """The arguments with `convert` applied to each tensor, once. A container in which nothing changes is not copied."""
    return _converted(arguments, convert, {})


def _converted(
    thing: Any, convert: Callable[[torch.Tensor], torch.Tensor], done: dict[int, object]
) -> object:
    if id(thing) not in done:
        # It may contain itself.
        done[id(thing)] = convert(thing) if isinstance(thing, torch.Tensor) else thing
        if _is_container(thing, any_object=False):
            old = dict(thing if isinstance(thing, MappingProxyType) else _items(thing))
            new = {key: _converted(item, convert, done) for key, item in old.items()}
            if changed := {key: item for key, item in new.items() if item is not old[key]}:
                done[id(thing)] = _copied(thing, changed)
    return done[id(thing)]


def _copied(container: Any, changed: dict[Any, object]) -> object:
    if isinstance(container, tuple):
        return _tuple_like(container, [changed.get(place, item) for place, item in enumerate(container)])
    if isinstance(container, MappingProxyType):
        return MappingProxyType({**container, **changed})
    try:
        new = copy.copy(container)
    except KeyError:  # from a dict whose `__getattr__` is its `__getitem__`
        new = type(container)(container)
    if isinstance(container, dict) and _is_own_attributes(container):
        object.__setattr__(new, "__dict__", new)
    for key, item in changed.items():
        _put(new, key, item)
    return new


def _is_own_attributes(container: dict[Any, object]) -> bool:
    """As after `self.__dict__ = self`."""
    return bool(type(container).__dictoffset__) and vars(container) is container


def _put(container: Any, key: Any, item: object) -> None:
    if isinstance(container, dict | list | deque):
        container[key] = item
    elif key in getattr(container, "__dict__", ()):
        vars(container)[key] = item
    else:
        object.__setattr__(container, key, item)
