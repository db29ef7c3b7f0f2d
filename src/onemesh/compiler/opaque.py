"""Objects, such as stencils, whose calls stand whole in Dynamo's graph, since they trace a function in their own way.

Dynamo cannot see what that function reads. So it guards the object's `_graph_key`, which changes when any of that has.
"""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onemesh.compiler.surroundings import Surroundings
from onemesh.nested import leaves
from onemesh.torch_compat.internals import is_fake

_keys = map(str, itertools.count())
_by_key: weakref.WeakValueDictionary[str, "Opaque"] = weakref.WeakValueDictionary()
_in_graphs: weakref.WeakKeyDictionary["Opaque", Surroundings] = weakref.WeakKeyDictionary()


class Opaque:
    def __init__(self) -> None:
        self._renew()

    def _renew(self) -> None:
        self._graph_key = next(_keys)
        _by_key[self._graph_key] = self

    def _reads(self) -> object:
        """All that a call depends on, but for its arguments."""
        raise NotImplementedError

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object], options: Any, fake: bool) -> Any:
        """With `fake`, the tensors have no values, and the results need only their shapes and dtypes."""
        raise NotImplementedError


def call(key: str, options: object, /, *args: object, **kwargs: object) -> Any:
    own = _by_key[key]
    if fake := any(isinstance(x, torch.Tensor) and is_fake(x) for x in leaves(args, kwargs)):
        _in_graphs.setdefault(own, Surroundings(own._reads()))
    return own._run(args, kwargs, options, fake)


def notice_changes() -> None:
    """Before a compiled call."""
    for own, known in list(_in_graphs.items()) if _in_graphs else ():
        if not known.have_values_of(Surroundings(own._reads())):
            del _in_graphs[own]
            own._renew()
