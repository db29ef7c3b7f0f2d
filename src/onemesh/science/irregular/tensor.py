"""A tensor whose rows are stored where a partition puts them, and are seen in the user's order."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from onemesh.nested import mapped
from onemesh.science.expressions.tracing import Keywords
from onemesh.science.irregular.numbering import Numbering
from onemesh.tensors.storage import Storage, View
from onemesh.tensors.tensor import Tensor, wrap

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = (
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")),
)
# Ops that treat each element alone. torch's `pointwise` tag finds the rest.
_ELEMENTWISE = {*_OPERATORS, "to", "float", "double", "half", "bfloat16", "int", "long", "bool", "contiguous"}
_ELEMENTWISE |= {"detach", "conj", "real", "imag", "zeros_like", "ones_like", "empty_like", "full_like"}
_ELEMENTWISE |= {"zero_", "fill_", "copy_", "requires_grad_", "isclose", "isfinite"}
# Ops to which the order of the rows is nothing, with the place of their `dim` argument.
_REDUCTIONS = dict.fromkeys(("sum", "mean", "prod", "amax", "amin", "all", "any", "count_nonzero"), 1)
_REDUCTIONS |= {"norm": 2, "linalg_norm": 2, "linalg_vector_norm": 2}
_PRODUCTS = {"dot", "vdot", "inner", "matmul", "__matmul__", "__rmatmul__", "linalg_vecdot"}
_METADATA = {"shape", "ndim", "dtype", "device", "requires_grad", "device_mesh", "local_shapes", "placements"}
_METADATA |= {"size", "dim", "numel", "element_size", "is_complex", "is_floating_point"}


class IrregularTensor:
    """A vector of a sparse matrix, or a field of particles. It takes torch's functions, methods and operators.

    Elementwise ops, reductions, dot products and indexing within the rows work where the data is. Anything else
    works on a copy in the user's order, and gives an ordinary `onemesh.Tensor`.
    """

    __slots__ = ("_mirror", "_numbering", "_stored")
    __array_priority__ = 2000  # so that NumPy's operators defer to ours

    def __init__(self, stored: Any, numbering: Numbering) -> None:
        self._stored, self._numbering = stored, numbering
        self._mirror: weakref.ref[_Mirror] | None = None

    def to_tensor(self) -> torch.Tensor:
        """A copy in the user's order, split into ranges over the same mesh."""
        return self._numbering.user_order(self._stored)

    def to_torch(self) -> torch.Tensor:
        """The whole value as a plain CPU tensor."""
        return self._numbering.fetch(self._stored)

    def __dlpack__(self, **options: Any) -> object:
        """Spares `torch.as_tensor` a fetch for each element."""
        if options.get("copy") is False:
            raise BufferError("These rows have no memory in this process to share: use .to_torch().")
        return self.to_torch().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return torch.empty(0).__dlpack_device__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _METADATA:
            return getattr(self._stored, name)
        if callable(getattr(type(self._stored), name)):
            return functools.partial(_method(name), self)
        if name == "grad":
            return None if self._stored.grad is None else IrregularTensor(self._stored.grad, self._numbering)
        return _call(name, operator.attrgetter(name), (self,), {})

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Keywords = None,
    ) -> object:
        return _call(getattr(function, "__name__", ""), function, args, kwargs or {})

    def __getitem__(self, key: object) -> Any:
        if _keeps_rows(key, self._stored.ndim):
            return _RowView(self, operator.itemgetter(key))
        return _mirrored(self)[_in_user_order(key)]

    def __setitem__(self, key: object, value: ArrayLike) -> None:
        if _keeps_rows(key, self._stored.ndim):
            self[key].copy_(value if isinstance(value, _ARRAYS) else torch.as_tensor(value, dtype=self.dtype))
            return
        whole = self.to_tensor()
        whole[_in_user_order(key)] = _in_user_order(value)
        self._stored.copy_(self._numbering.stored(whole))

    def __len__(self) -> int:
        return self._numbering.size

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.to_torch())

    def __bool__(self) -> bool:
        return bool(self._stored)

    def __float__(self) -> float:
        return float(self._stored)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_torch().numpy(), dtype)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: object, kwargs: object
    ) -> object:
        """NumPy would call `sum` and the like as methods, with arguments that torch's do not have."""
        return function(*mapped(args, _as_array), **mapped(kwargs, _as_array))

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"values": self.to_tensor()}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        if (values := state["values"]).shape != self.shape:
            raise ValueError(f"the saved values have shape {tuple(values.shape)}, not {tuple(self.shape)}.")
        self.copy_(values)

    def __deepcopy__(self, memo: object) -> "IrregularTensor":
        return IrregularTensor(self._stored.detach().clone(), self._numbering)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.to_torch().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.to_tensor())


class _RowView(IrregularTensor):
    """A view that has every row, such as a column. It follows its base when that migrates."""

    __slots__ = ("_base", "_make_view", "_source", "_view")

    def __init__(self, base: IrregularTensor, make_view: Callable[[Tensor], Tensor]) -> None:
        self._base, self._make_view, self._mirror = base, make_view, None
        self._source, self._view = base._stored, make_view(base._stored)

    @property
    def _numbering(self) -> Numbering:  # type: ignore[override]
        return self._base._numbering

    @property
    def _stored(self) -> Tensor:
        if self._source is not (source := self._base._stored):
            self._source, self._view = source, self._make_view(source)
        return self._view


class _Mirror(Storage):
    """A copy of the rows in the user's order, whose writes go back to the rows."""

    __slots__ = ("_rows", "_sentinel", "_source")

    def __init__(self, rows: IrregularTensor) -> None:
        super().__init__(rows._numbering.user_order(rows._stored)._node.current())
        self._rows = rows
        self._catch_up()

    @property
    def is_current(self) -> bool:
        return self._sentinel.value is not None and self._rows._stored is self._source

    def drop_views(self, changed: bool = True) -> None:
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
        self._source: Tensor = self._rows._stored
        node = self._source._node
        self._sentinel = View(node, lambda view: None)
        self._sentinel.value = node.current()
        node.storage.track(self._sentinel)


def _mirrored(rows: IrregularTensor) -> torch.Tensor:
    """The rows in the user's order. While they do not change, all such tensors share their memory."""
    if rows._stored.requires_grad:
        return rows._numbering.user_order(rows._stored)
    mirror = rows._mirror() if rows._mirror else None
    if mirror is None or not mirror.is_current:
        rows._mirror = weakref.ref(mirror := _Mirror(rows))
    return wrap(mirror)


_Array = IrregularTensor | torch.Tensor | np.ndarray
_ARRAYS = (IrregularTensor, torch.Tensor, np.ndarray)


def stored_in(numbering: Numbering, rows: ArrayLike) -> Tensor:
    """Any kind of array as stored rows of `numbering`: an IrregularTensor's own memory, if that will do."""
    if isinstance(rows, IrregularTensor) and rows._numbering is numbering:
        return numbering.placed(rows._stored)
    return numbering.stored(as_tensor(rows))


def as_rows(values: ArrayLike) -> IrregularTensor | torch.Tensor:
    return values if isinstance(values, IrregularTensor) else as_tensor(values)


def as_tensor(values: ArrayLike) -> torch.Tensor:
    if isinstance(values, IrregularTensor):
        return values.to_tensor()
    if isinstance(values, torch.Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"expected an array of numbers, not {type(values).__name__} of {array.dtype}.")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def _call(
    name: str, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    if (out := kwargs.get("out")) is not None and isinstance(out, IrregularTensor):
        return out.copy_(_call(name, function, args, {k: v for k, v in kwargs.items() if k != "out"}))
    args = [as_tensor(x) if isinstance(x, np.ndarray) else x for x in args]
    arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, _ARRAYS)]
    first = next((x for x in arrays if isinstance(x, IrregularTensor)), None)
    in_place = _is_in_place(name) or bool(kwargs.get("inplace"))
    keeps_rows = None
    if first is not None and out is None and (not in_place or first is args[0]):
        keeps_rows = _effect_on_rows(name, args, kwargs, arrays, first)
    if keeps_rows is None or first is None:
        ordered = _in_user_order(args)
        if in_place and args[0] is first and first is not None:
            ordered[0] = first.to_tensor()  # unlike a mirror, it can carry a gradient back
        result = function(*ordered, **_in_user_order(dict(kwargs)))
        if not (in_place and args[0] is first and first is not None):
            return result
        if result.shape != first.shape:
            raise ValueError(f"{name} would change the shape in place: use the op that makes a new tensor.")
        first._stored.copy_(first._numbering.stored(result))
        return first

    def stored(x: object) -> object:
        if isinstance(x, IrregularTensor) and x._numbering is first._numbering:
            return x._stored
        if isinstance(x, _ARRAYS) and x.ndim == first.ndim and len(x) == len(first):
            return stored_in(first._numbering, x)
        return _in_user_order(x)

    result = function(*map(stored, args), **{key: stored(value) for key, value in kwargs.items()})
    if not keeps_rows or result is NotImplemented:
        return result
    if result is first._stored:
        return first
    if args and args[0] is first and result._node.storage is first._stored._node.storage:
        return _RowView(first, lambda base: function(base, *args[1:], **kwargs))
    return IrregularTensor(result, first._numbering)


def _effect_on_rows(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], arrays: list[_Array], first: IrregularTensor
) -> bool | None:
    """True if the op keeps the rows, False if it reduces them away, None if it depends on their order."""
    ndim, size = first.ndim, len(first)
    for x in arrays:
        if x.ndim > ndim or (x.ndim < ndim and isinstance(x, IrregularTensor)):
            return None
        if x.ndim == ndim and len(x) not in (1, size):
            return None
    if name in _REDUCTIONS:
        place = _REDUCTIONS[name]
        dims = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis"))
        dims = [dims] if isinstance(dims, int | np.integer) else dims
        return bool(dims) and all(dim % ndim for dim in dims)
    if name in ("min", "max", "var", "std") and len(args) + len(kwargs) == 1:
        return False
    if name in ("equal", "allclose") or (name in _PRODUCTS and all(x.ndim == 1 for x in arrays)):
        return False
    if name == "unsqueeze" and len(args) == 2:
        return args[1] % (ndim + 1) > 0 or None
    if name == "where" and len(args) + len(kwargs) == 1:
        return None
    return _is_elementwise(name) or None


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name in _ELEMENTWISE or name.startswith("_") or not hasattr(torch.ops.aten, name):
        return name in _ELEMENTWISE
    packet = getattr(torch.ops.aten, name)
    tags = [tag for overload in packet.overloads() for tag in getattr(packet, overload).tags]
    is_random = torch.Tag.nondeterministic_seeded in tags
    return torch.Tag.pointwise in tags and not is_random and name not in ("min", "max")


def _is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name[2:3] == "i" and name[3:-2] in _BINARY
    return name.endswith("_")


def _keeps_rows(key: object, ndim: int) -> bool:
    """Whether indexing by `key` gives a view that has every row."""
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    if not all(item is None or item is ... or type(item) in (int, slice) for item in rest):
        return False
    if first is ...:
        return sum(type(item) in (int, slice) for item in rest) < ndim
    return isinstance(first, slice) and first == slice(None)


def _in_user_order(values: object) -> Any:
    def convert(leaf: object) -> object:
        if isinstance(leaf, IrregularTensor):
            return _mirrored(leaf)
        return as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

    return mapped(values, convert)


def _as_array(leaf: object) -> object:
    if not isinstance(leaf, IrregularTensor):
        return leaf
    array = np.asarray(leaf)
    array.flags.writeable = False  # a write to it could not reach the workers
    return array


def _method(name: str) -> Callable[..., object]:
    def on_tensor(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        return getattr(tensor, name)(*args, **kwargs)

    return lambda *args, **kwargs: _call(name, on_tensor, args, kwargs)


for _name in (*_OPERATORS, "__matmul__", "__rmatmul__"):
    setattr(IrregularTensor, _name, _method(_name))
