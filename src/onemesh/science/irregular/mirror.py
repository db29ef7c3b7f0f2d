"""A copy of scattered rows in the user's order, whose writes go back to the rows."""

import weakref
from typing import Protocol

import torch

from onemesh.science.irregular.numbering import Numbering
from onemesh.tensors.storage import Storage, View
from onemesh.tensors.tensor import Tensor, wrap


class Rows(Protocol):
    _stored: Tensor
    _numbering: Numbering
    _mirror: "weakref.ref[Mirror] | None"


class Mirror(Storage):
    __slots__ = ("_rows", "_sentinel", "_source")

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows._numbering.user_order(rows._stored)._node.current())  # type: ignore[attr-defined]
        self._rows = rows
        self._catch_up()

    @property
    def is_current(self) -> bool:
        return self._sentinel.value is not None and self._rows._stored is self._source

    def drop_views(self) -> None:
        """Every write ends with this."""
        super().drop_views()
        if not self.is_current:
            raise RuntimeError(
                "This slice is out of date: its vector or field has changed, or migrated, since it was taken. "
                "Take it again to write through it, or clone it to have a tensor of your own."
            )
        self._source.copy_(self._rows._numbering.stored(wrap(self)))
        self._catch_up()

    def _catch_up(self) -> None:
        # A write to a storage drops the pieces of its views, so a view that nobody reads shows any change.
        self._source = self._rows._stored
        node = self._source._node
        self._sentinel = View(node, lambda view: None)
        self._sentinel.value = node.current()
        node.storage.track(self._sentinel)


def mirrored(rows: Rows) -> torch.Tensor:
    """The rows in the user's order. While they do not change, all such tensors share their memory."""
    if rows._stored.requires_grad:
        return rows._numbering.user_order(rows._stored)
    mirror = rows._mirror() if rows._mirror else None
    if mirror is None or not mirror.is_current:
        rows._mirror = weakref.ref(mirror := Mirror(rows))
    return wrap(mirror)
