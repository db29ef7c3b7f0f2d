"""`om.zeros`, `om.rand`, `om.distribute_tensor` and the other factories. Each worker builds only its piece."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NotRequired, SupportsIndex, TypedDict, Unpack

import numpy as np
import torch

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, checked_mesh
from onemesh.layout.placements import Placement
from onemesh.ops.creation import kernels
from onemesh.ops.creation.random import Rng, check_integers, drawn
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import LocalDevice, Scalar
from onemesh.runtime.protocol.plans import LocalCall, Steps
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, redistributed, uploaded, wrap
from onemesh.tensors.transfers import move
from onemesh.tensors.values import Value, run_plan, spec_of

Placements = Sequence[Placement] | None
DType = torch.dtype | None
Size = SupportsIndex | Sequence[SupportsIndex]
# A number may also come as a NumPy scalar, or in a tensor or an array of one element.
Real = float | np.generic | np.ndarray | torch.Tensor
Number = Real | complex


class Where(TypedDict):
    """The keywords that every factory takes. Without `placements`, the tensor is replicated."""

    device_mesh: DeviceMesh
    placements: NotRequired[Placements]
    requires_grad: NotRequired[bool]


def _making(
    function: object, layout: Layout, dtype: torch.dtype, scalars: list[Scalar], rank: int
) -> LocalCall:
    return function, (layout.box(rank), dtype, LocalDevice(), *scalars), {}


def created(
    function: Callable[..., torch.Tensor], layout: Layout, dtype: torch.dtype, *args: object
) -> Tensor:
    """A tensor whose pieces are `function(box, dtype, device, *args)`."""
    value = Value(spec := spec_of(current_pool(), layout.reduced(), dtype))

    def plan() -> Steps:
        call = partial(_making, function, spec.layout, dtype, [Scalar(index) for index in range(len(args))])
        return Steps(function.__name__, layout.mesh, call, [spec.output()])

    run_plan((function, spec, len(args)), plan, (), [value], args)
    return wrap(Storage(move(value, layout) if layout.partial else value))


def _make(
    function: Callable[..., torch.Tensor],
    size: Sequence[Size],
    sample: torch.Tensor,
    args: Callable[[tuple[int, ...]], Sequence[object]],
    *,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
    requires_grad: bool = False,
    **unknown: object,
) -> Tensor:
    """`sample` is what torch's own factory gave for one element, so its checks and its dtype are torch's."""
    if unknown or device_mesh is None:
        wrong = f", not {min(unknown)}=" if unknown else ""
        raise TypeError(
            f"Say where the new tensor lives with device_mesh= and, to split it, placements={wrong}."
        )
    lengths: Sequence[Any] = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = tuple(map(operator.index, lengths))
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    layout = Layout.of(checked_mesh(device_mesh), shape, placements)
    return created(function, layout, sample.dtype, *args(shape)).requires_grad_(requires_grad)


def full(size: Size, fill_value: Number, *, dtype: DType = None, **where: Unpack[Where]) -> Tensor:
    """As `torch.full`. Like every factory it takes `device_mesh`, `placements` and `requires_grad`."""
    fill = _number(fill_value)
    sample = torch.full((), fill, dtype=dtype, device="cpu")
    return _make(kernels.full, [size], sample, lambda shape: [fill], **where)


def empty(*size: Size, dtype: DType = None, **where: Unpack[Where]) -> Tensor:
    return _make(kernels.full, size, _sample(dtype), lambda shape: [None], **where)


def zeros(*size: Size, dtype: DType = None, **where: Unpack[Where]) -> Tensor:
    return _make(kernels.full, size, _sample(dtype), lambda shape: [0], **where)


def ones(*size: Size, dtype: DType = None, **where: Unpack[Where]) -> Tensor:
    return _make(kernels.full, size, _sample(dtype), lambda shape: [1], **where)


def arange(
    start: Real | None = None,
    end: Real | None = None,
    step: Real = 1,
    *,
    dtype: DType = None,
    **where: Unpack[Where],
) -> Tensor:
    """As `torch.arange`: `arange(end)`, or `arange(start, end, step)`."""
    first, stop, stride = map(_number, (0, start, step) if end is None else (start or 0, end, step))
    dtype = dtype or torch.result_type(torch.tensor(0), first + stop + stride)
    sample = torch.arange(first, first, stride, dtype=dtype, device="cpu")
    if not math.isfinite(stop) or (stop - first) * stride < 0:
        raise RuntimeError(f"arange cannot reach {stop} from {first} in steps of {stride}.")
    whole = isinstance(first + stop + stride, int)
    count = len(range(first, stop, stride)) if whole else math.ceil((stop - first) / stride)
    return _make(kernels.arange, [count], sample, lambda shape: [first, stride], **where)


def linspace(
    start: Number, end: Number, steps: int, *, dtype: DType = None, **where: Unpack[Where]
) -> Tensor:
    first, last = _number(start), _number(end)
    sample = torch.linspace(first, last, min(steps, 1), dtype=dtype, device="cpu")
    return _make(kernels.linspace, [steps], sample, lambda shape: [first, last, steps], **where)


def eye(n: int, m: int | None = None, *, dtype: DType = None, **where: Unpack[Where]) -> Tensor:
    sample = torch.eye(1, dtype=dtype, device="cpu")
    return _make(kernels.eye, [n, n if m is None else m], sample, lambda shape: [], **where)


def _random(
    kind: str, size: Sequence[Size], sample: torch.Tensor, a: int, b: int, generator: Rng, where: Where
) -> Tensor:
    return _make(drawn, size, sample, lambda shape: [kind, shape, a, b, draw_key(generator)], **where)


def rand(*size: Size, generator: Rng = None, dtype: DType = None, **where: Unpack[Where]) -> Tensor:
    return _random("uniform", size, _floating("rand", dtype), 0, 1, generator, where)


def randn(*size: Size, generator: Rng = None, dtype: DType = None, **where: Unpack[Where]) -> Tensor:
    return _random("normal", size, _floating("randn", dtype), 0, 1, generator, where)


def randint(
    low: SupportsIndex | None = None,
    high: Size | None = None,
    size: Size | None = None,
    *,
    generator: Rng = None,
    dtype: DType = None,
    **where: Unpack[Where],
) -> Tensor:
    """As `torch.randint`: `randint(high, size)`, or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if size is None or high is None or isinstance(high, Sequence):
        raise TypeError("randint takes (high, size) or (low, high, size).")
    low, high, dtype = operator.index(low or 0), operator.index(high), dtype or torch.int64
    check_integers(low, high, dtype)
    return _random("integer", [size], _sample(dtype), low, high, generator, where)


def _sample(dtype: DType) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device="cpu")


def _floating(name: str, dtype: DType) -> torch.Tensor:
    sample = _sample(dtype)
    if not (sample.is_floating_point() or sample.is_complex()):
        raise NotImplementedError(f"{name} needs a floating-point or complex dtype, not {dtype}.")
    return sample


def _number(value: Number | None) -> Any:
    return value.item() if value is not None and hasattr(value, "item") else value


def tensor(
    data: object,
    *,
    device_mesh: DeviceMesh,
    placements: Placements = None,
    dtype: DType = None,
    requires_grad: bool = False,
) -> Tensor:
    """As `torch.tensor`: a copy of `data`, outside its autograd history."""
    if torch.is_tensor(data):
        plain = data.detach().to(dtype or data.dtype)
    else:
        plain = torch.tensor(data, dtype=dtype, device="cpu")
    return distribute_tensor(plain, device_mesh, placements).requires_grad_(requires_grad)


def distribute_tensor(
    tensor: torch.Tensor | np.ndarray, device_mesh: DeviceMesh, placements: Placements = None
) -> Tensor:
    """A copy of a torch tensor or NumPy array on a mesh: a leaf that keeps `requires_grad`."""
    if not torch.is_tensor(tensor):
        if not hasattr(tensor, "__array__"):
            raise TypeError(
                f"distribute_tensor takes a torch tensor or NumPy array, not {type(tensor).__name__}: use om.tensor."
            )
        tensor = _from_array(tensor.__array__())
    layout = Layout.of(checked_mesh(device_mesh), tensor.shape, placements)
    source = tensor.detach()
    if isinstance(source, Tensor):
        return redistributed(source, layout).requires_grad_(tensor.requires_grad)
    return uploaded(source, current_pool(), layout).requires_grad_(tensor.requires_grad)


def _from_array(array: np.ndarray) -> torch.Tensor:
    """torch shares no array that is read-only, reversed or of the other byte order."""
    if not array.flags.writeable or min(array.strides, default=0) < 0 or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
