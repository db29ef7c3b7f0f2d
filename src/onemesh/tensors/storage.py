"""Storage owns the data; a view is a recipe.

A view's pieces are made from its parent's when first needed, and dropped when the storage changes. Mostly they
share the parent's memory. Where the parent had to move first they do not, and writes are copied back.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from onemesh.layout.layout import Layout, Region
from onemesh.layout.moves import scattered
from onemesh.tensors.transfers import move, move_all
from onemesh.tensors.values import Value

# Held while pieces are looked up and used, since another thread may release them or replace them.
lock = threading.RLock()


class Storage:
    __slots__ = ("__weakref__", "_limit", "_views", "cast", "gathered", "parameter", "value")
    offset = 0
    # Set only where the value's spec is `gathered_on_use`: see `sharded_parameters`.
    parameter: Any  # a `ShardedParameter`, which is built on this module
    gathered: Value | None
    cast: Any  # a `Cast` of the present values, if there is one
    view_class: ClassVar[type["View"]]

    def __init__(self, value: Value) -> None:
        self.value = value
        self._views: list[weakref.ref[View]] | None = None

    @property
    def storage(self) -> "Storage":
        return self

    def current(self) -> Value:
        return self.value

    def track(self, view: "View") -> None:
        if self._views is None:
            self._views, self._limit = [], 32
        elif len(self._views) > self._limit:
            self._views = [ref for ref in self._views if ref() is not None]
            self._limit = 32 + 2 * len(self._views)
        self._views.append(weakref.ref(view))

    def drop_views(self, changed: bool = True) -> None:
        """Free every view's pieces. Each is made again at its next use."""
        for ref in self._views or ():
            if (view := ref()) is not None:
                view.value = view.moved = None
        self._views = self.gathered = None
        if changed:
            self.cast = None

    def replace(self, value: Value) -> None:
        """Take the same elements in another layout."""
        self.drop_views()
        self.value = value

    def written(self) -> None:
        self.drop_views()


class Excerpt(Storage):
    """While `compile` records: stands for a view, of which only the elements are known and not the storage."""

    __slots__ = ()


class View:
    """`recipe(view)` sets `value`, and `moved` if the parent had to be copied into another layout first."""

    __slots__ = ("__weakref__", "may_copy", "moved", "offset", "parent", "recipe", "storage", "value")

    def __init__(self, parent: "Node", recipe: Callable[["View"], None]) -> None:
        self.parent = parent
        self.storage: Storage = parent.storage
        self.recipe = recipe
        self.value: Value | None = None
        self.moved: Value | None = None
        self.may_copy = False  # a local reshape copies where a piece's strides demand it
        self.offset: int = parent.offset

    def current(self) -> Value:
        if self.value is None:
            # Stale parents first, in a loop: `x = x[1:]` makes chains longer than the recursion limit.
            stale: list[View] = [self]
            while isinstance(parent := stale[-1].parent, View) and parent.value is None:
                stale.append(parent)
            for view in reversed(stale):
                view.recipe(view)
                self.storage.track(view)
        return self.value  # type: ignore[return-value]


Node = Storage | View
Storage.view_class = View


def reduce_pending(nodes: Sequence[Node], targets: Sequence[Layout | Region | None]) -> None:
    """Carry out pending reductions, once: the results replace the storages' pieces.

    Where a storage is wanted split along the reduced axes, it is scattered rather than replicated.
    """
    wanted: dict[Storage, Layout] = {}
    for node, target in zip(nodes, targets):
        layout = node.storage.value.spec.layout
        if layout.partial:
            direct = target is not None and node is node.storage
            wanted[node.storage] = (
                scattered(layout, target, layout.partial) if direct and target else layout.reduced()
            )
    for storage in wanted:
        storage.drop_views()
    results = move_all([storage.value for storage in wanted], list(wanted.values()), share=True)
    for storage, result in zip(wanted, results):
        storage.value = result


def fully_reduced(node: Node) -> Value:
    with lock:
        if node.current().spec.layout.partial:
            reduce_pending([node], [None])
        return node.current()


def copied(node: Node, copies: dict[Node, Node]) -> Node:
    chain = [node]  # a loop, since it may be longer than the recursion limit
    while isinstance(last := chain[-1], View) and last not in copies:
        chain.append(last.parent)
    for old in reversed(chain):
        if old in copies:
            continue
        if isinstance(old, View):
            copies[old] = View(copies[old.parent], old.recipe)
        else:
            copies[old] = Storage(move(old.value, old.value.spec.layout))
    return copies[node]
