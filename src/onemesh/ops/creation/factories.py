"""The functions that make distributed tensors. Each worker builds only its own piece."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, checked_mesh
from onemesh.layout.placements import Placement
from onemesh.ops.creation import kernels
from onemesh.ops.creation.random import check_integers, drawn
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.protocol.commands import LocalDevice, Run, Scalar, Step
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.storage import Storage
from onemesh.tensors.tensor import Tensor, redistributed, uploaded, wrap
from onemesh.tensors.transfers import move
from onemesh.tensors.values import SentPlan, Value, remember, spec_of

Placements = Sequence[Placement] | None


def created(function: Callable[..., Any], layout: Layout, dtype: torch.dtype, *args: Any) -> Tensor:
    """A tensor whose pieces are `function(box, dtype, device, *args)`."""
    pool, mesh, whole = current_pool(), layout.mesh, layout.reduced()
    key = (function, whole, dtype, len(args))
    if (plan := pool.plans.get(key)) is None:
        pool.attach(mesh)
        spec, scalars = spec_of(pool, whole, dtype), [Scalar(index) for index in range(len(args))]
        steps = {
            worker: Step(
                function.__name__,
                function,
                (box, dtype, LocalDevice(), *scalars),
                {},
                [spec.piece(shape)],
                (),
                mesh.device_type,
            )
            for worker, box, shape in zip(mesh.workers, whole.boxes, whole.local_shapes)
        }
        plan = remember(pool, key, (spec, SentPlan(pool, steps)))
    value = Value(plan[0])
    pool.stream.emit(Run(value.mask, plan[1].handle, (), (value.handle,), args, user_site()))
    return wrap(Storage(move(value, layout) if layout.partial else value))


def _make(
    function: Callable[..., Any],
    size: Sequence[Any],
    sample: torch.Tensor,
    args: Callable[[tuple[int, ...]], Sequence[Any]],
    *,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
    requires_grad: bool = False,
    **unknown: Any,
) -> Tensor:
    """`sample` is what torch's own factory gave for one element, so its checks and its dtype are torch's."""
    if unknown or device_mesh is None:
        wrong = f", not {min(unknown)}=" if unknown else ""
        raise TypeError(
            f"Say where the new tensor lives with device_mesh= and, to split it, placements={wrong}."
        )
    size = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = tuple(map(operator.index, size))
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    layout = Layout.of(checked_mesh(device_mesh), shape, placements)
    return created(function, layout, sample.dtype, *args(shape)).requires_grad_(requires_grad)


def full(size: Sequence[int], fill_value: Any, *, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    """As `torch.full`. Like every factory it takes `device_mesh`, `placements` and `requires_grad`."""
    fill_value = _number(fill_value)
    sample = torch.full((), fill_value, dtype=dtype, device="cpu")
    return _make(kernels.full, [size], sample, lambda shape: [fill_value], **where)


def empty(*size: Any, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    return _make(
        kernels.full, size, torch.empty((), dtype=dtype, device="cpu"), lambda shape: [None], **where
    )


def zeros(*size: Any, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    return _make(kernels.full, size, torch.empty((), dtype=dtype, device="cpu"), lambda shape: [0], **where)


def ones(*size: Any, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    return _make(kernels.full, size, torch.empty((), dtype=dtype, device="cpu"), lambda shape: [1], **where)


def arange(
    start: Any = None, end: Any = None, step: Any = 1, *, dtype: torch.dtype | None = None, **where: Any
) -> Tensor:
    start, end = (0, start) if end is None else (start or 0, end)
    start, end, step = map(_number, (start, end, step))
    sample = torch.arange(
        start,
        start,
        step,
        dtype=dtype or torch.result_type(torch.tensor(0), start + end + step),
        device="cpu",
    )
    if not math.isfinite(end) or (end - start) * step < 0:
        raise RuntimeError(f"arange cannot reach {end} from {start} in steps of {step}.")
    whole = isinstance(start + end + step, int)
    count = len(range(start, end, step)) if whole else math.ceil((end - start) / step)
    return _make(kernels.arange, [count], sample, lambda shape: [start, step], **where)


def linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    start, end = _number(start), _number(end)
    sample = torch.linspace(start, end, min(steps, 1), dtype=dtype, device="cpu")
    return _make(kernels.linspace, [steps], sample, lambda shape: [start, end, steps], **where)


def eye(n: int, m: int | None = None, *, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    return _make(
        kernels.eye,
        [n, n if m is None else m],
        torch.eye(1, dtype=dtype, device="cpu"),
        lambda shape: [],
        **where,
    )


def _random(kind: str, size: Any, sample: torch.Tensor, a: Any, b: Any, generator: Any, where: Any) -> Tensor:
    return _make(drawn, size, sample, lambda shape: [kind, shape, a, b, draw_key(generator)], **where)


def rand(
    *size: Any, generator: torch.Generator | None = None, dtype: torch.dtype | None = None, **where: Any
) -> Tensor:
    return _random("uniform", size, _floating("rand", dtype), 0, 1, generator, where)


def randn(
    *size: Any, generator: torch.Generator | None = None, dtype: torch.dtype | None = None, **where: Any
) -> Tensor:
    return _random("normal", size, _floating("randn", dtype), 0, 1, generator, where)


def randint(
    low: Any = None,
    high: Any = None,
    size: Any = None,
    *,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    **where: Any,
) -> Tensor:
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    low, high, dtype = operator.index(low or 0), operator.index(high), dtype or torch.int64
    check_integers(low, high, dtype)
    return _random("integer", [size], torch.empty((), dtype=dtype, device="cpu"), low, high, generator, where)


def _floating(name: str, dtype: torch.dtype | None) -> torch.Tensor:
    sample = torch.empty((), dtype=dtype, device="cpu")
    if not (sample.is_floating_point() or sample.is_complex()):
        raise NotImplementedError(f"{name} needs a floating-point or complex dtype, not {dtype}.")
    return sample


def _number(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def tensor(
    data: Any,
    *,
    device_mesh: DeviceMesh,
    placements: Placements = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """As `torch.tensor`: a copy of `data`, outside its autograd history."""
    plain = (
        data.detach().to(dtype or data.dtype)
        if torch.is_tensor(data)
        else torch.tensor(data, dtype=dtype, device="cpu")
    )
    return distribute_tensor(plain, device_mesh, placements).requires_grad_(requires_grad)


def distribute_tensor(tensor: Any, device_mesh: DeviceMesh, placements: Placements = None) -> Tensor:
    """A copy of a torch tensor or NumPy array on a mesh: a leaf that keeps `requires_grad`."""
    if not torch.is_tensor(tensor):
        if not hasattr(tensor, "__array__"):
            raise TypeError(
                f"distribute_tensor takes a torch tensor or NumPy array, not {type(tensor).__name__}: use om.tensor."
            )
        tensor = _from_array(tensor.__array__())
    layout = Layout.of(checked_mesh(device_mesh), tensor.shape, placements)
    source = tensor.detach()
    result = (
        redistributed(source, layout)
        if isinstance(source, Tensor)
        else uploaded(source, current_pool(), layout)
    )
    return result.requires_grad_(tensor.requires_grad)


def _from_array(array: Any) -> torch.Tensor:
    """torch shares no array that is read-only, reversed or of the other byte order."""
    if not array.flags.writeable or min(array.strides, default=0) < 0 or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
