"""Keeps one object for each value, so that it hashes and compares by identity and works out its properties once."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")


class _Entry(weakref.ref[T]):
    __slots__ = ("key",)
    key: Hashable


class Interned(dict[Hashable, Callable[[], T | None]]):
    """`table[key]()` is the living object of that key, or None. It takes a third of a `WeakValueDictionary`'s time."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The collector may call `_drop` in the middle of `add`.
        self._on_death = self._drop

    def __missing__(self, key: Hashable) -> Callable[[], None]:
        return type(None)

    def add(self, key: Hashable, new: T) -> T:
        """`new`, unless another thread has been quicker."""
        entry = _Entry(new, self._on_death)
        entry.key = key
        with self._lock:
            if (known := self.setdefault(key, entry)()) is None:
                self[key], known = entry, new
        return known

    def _drop(self, entry: _Entry[T]) -> None:
        with self._lock:
            if self.get(entry.key) is entry:
                del self[entry.key]


class lazy(Generic[T]):
    """`functools.cached_property`, which before Python 3.12 takes a lock that all instances share."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> "lazy[T]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> "lazy[T] | T":
        if instance is None:
            return self
        value = instance.__dict__[self._name] = self._compute(instance)
        return value
