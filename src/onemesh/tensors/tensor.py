"""The tensor that users hold: a real `torch.Tensor` with a global shape and no data."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import torch
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh, checked_mesh
from onemesh.layout.placements import Placement
from onemesh.layout.strides import dense_strides
from onemesh.runtime.controller.answers import Future
from onemesh.runtime.controller.pool import Pool
from onemesh.tensors import rescue, transfers
from onemesh.tensors.memory import local_copy
from onemesh.tensors.methods import in_place, is_there, kept_in_place, text
from onemesh.tensors.sharded_parameters import ShardedParameter
from onemesh.tensors.storage import Node, Storage, copied, fully_reduced, lock
from onemesh.tensors.values import Spec, Value, spec_of
from onemesh.torch_compat import internals
from onemesh.torch_compat.internals import WRAPPER_OPTIONS, forbid_memory_access, make_wrapper

_data: Any = torch.Tensor.data
_CPU = torch.device("cpu")


class _Unplaced:
    """The tensors of parallelized models that are new, or have a new shape. The model's next call places them."""

    def __init__(self) -> None:
        self.tensors = WeakIdKeyDictionary()
        self.additions = 0

    def add(self, tensor: torch.Tensor) -> None:
        self.tensors[tensor] = None
        self.additions += 1


unplaced = _Unplaced()


class Tensor(torch.Tensor):
    """A tensor whose pieces live on the workers of a mesh. Make one with a factory or `distribute_tensor`."""

    _node: Node
    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]
    # `ops/entry.py` supplies `__torch_dispatch__`.

    def __new__(cls, *args: object, **kwargs: object) -> "Tensor":
        raise TypeError(
            "Make an onemesh tensor with om.tensor, om.zeros and the like, or om.distribute_tensor."
        )

    @property
    def device_mesh(self) -> DeviceMesh:
        return layout_of(self).mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return shown_layout(self).placements

    @property
    def local_shapes(self) -> list[torch.Size]:
        return [torch.Size(shape) for shape in shown_layout(self).local_shapes]

    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None
    ) -> "Tensor":
        """A copy in another layout, on this mesh or another. Gradients flow back through it."""
        mesh = self.device_mesh if device_mesh is None else checked_mesh(device_mesh)
        return redistributed(self, Layout.of(mesh, self.shape, placements))

    def to_torch(self) -> torch.Tensor:
        """The whole value as a plain CPU tensor, outside autograd."""
        return rescue.reading(self._node, lambda node: _fetch(node).result())

    def to_torch_async(self) -> Future[torch.Tensor]:
        """The value as it is now, as a future that has `.result()` and can be awaited."""
        return rescue.reading(self._node, _fetch)

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
        return _Fetch.apply(self).to(memory_format=memory_format)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """On a mesh of GPUs, a tensor is on "cuda" already, whichever card is named."""
        if args and type(args[0]) is torch.dtype:
            return super().to(*args, **kwargs)
        if (
            len(args) == 1
            and type(args[0]) is torch.device
            and args[0] == _CPU
            and not kwargs
            and layout_of(self).mesh.device_type == "cpu"
        ):
            return self  # as `clip_grad_norm_` asks of every norm
        # torch's parser of these arguments knows all but `copy`, which may follow `non_blocking`.
        flags = [arg for arg in args if type(arg) is bool]
        copy, others = kwargs.pop("copy", flags[1:] == [True]), args[: len(args) - len(flags[1:])]
        device, dtype, non_blocking, memory_format = internals.parse_to(*others, **kwargs)
        if device is not None and device.type == self.device_mesh.device_type:
            device = None
        return super().to(
            device, dtype, non_blocking, copy, memory_format=memory_format or torch.preserve_format
        )

    def cuda(
        self,
        device: torch.device | int | str | None = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> torch.Tensor:
        if self.device_mesh.device_type == "cuda":
            return super().to(memory_format=memory_format)
        return super().cuda(device, non_blocking, memory_format=memory_format)

    def item(self) -> Any:
        if self.numel() != 1:
            raise RuntimeError(f"a Tensor with {self.numel()} elements cannot be converted to Scalar")
        return rescue.reading(self._node, _fetch_number)

    def tolist(self) -> Any:
        return self.to_torch().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """A copy of the value. It is read-only, because a write to it could not reach the workers."""
        array = self.to_torch().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("An onemesh tensor cannot become an array without a copy.")
        array = self.to_torch().requires_grad_(self.requires_grad).__array__(dtype)
        if not copy and dtype is None:
            array.flags.writeable = False  # see `numpy`
        return array

    def untyped_storage(self) -> torch.UntypedStorage:
        """A read-only copy of the storage, as it is now."""
        return super().untyped_storage() if internals.tracing() else local_copy(self._node.storage)

    def data_ptr(self) -> int:
        """The address of the first element in `untyped_storage()`."""
        if internals.tracing() or not self.numel():
            return 0
        return local_copy(self._node.storage).data_ptr() + self._node.offset * self.element_size()

    const_data_ptr = data_ptr

    def apply_(self, callable: Callable[..., complex]) -> "Tensor":
        self.copy_(self.to_torch().requires_grad_(self.requires_grad).apply_(callable))
        return self

    def __setitem__(self, index: object, value: object) -> None:
        shares = isinstance(value, Tensor) and value._node.storage is self._node.storage
        if not (shares and is_there(self, index, value)):  # type: ignore[arg-type]
            super().__setitem__(*kept_in_place(layout_of(self), index, value))

    t_, transpose_, swapaxes_, swapdims_ = map(in_place, ("t", "transpose", "swapaxes", "swapdims"))
    squeeze_, unsqueeze_, as_strided_ = map(in_place, ("squeeze", "unsqueeze", "as_strided"))

    def __dlpack__(self, **options: object) -> NoReturn:
        raise BufferError("An onemesh tensor has no memory in this process to share: use .to_torch().")

    # torch calls these with dispatch switched off, as in `torch.tensor([a, b])`.
    def __float__(self) -> float:
        return float(self._one())

    def __int__(self) -> int:
        return int(self._one())

    def __complex__(self) -> complex:
        return complex(self._one())

    def __index__(self) -> int:
        if self.numel() != 1 or self.is_floating_point() or self.is_complex():
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return int(self.item())

    def _one(self) -> Any:
        if self.numel() != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return self.item()

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 else object.__format__(self, format_spec)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return text(self, self.placements)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Pickled, a tensor is its value: the file opens anywhere, with or without workers."""
        value = self.to_torch().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            value = torch.nn.Parameter(value, self.requires_grad)
        return value.__reduce_ex__(protocol)

    def __copy__(self) -> "Tensor":
        result = self.detach().requires_grad_(self.requires_grad)
        result.__dict__.update(self.__dict__)
        return result  # type: ignore[return-value]

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Tensor":
        """Tensors that share a storage go on sharing its copy. As in torch, a parameter gives only its values."""
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy.")
        if not (is_parameter := isinstance(self, torch.nn.Parameter)):
            node = copied(self._node, memo.setdefault(Storage, {}))
        elif isinstance(self._node, Storage):
            node = copied(self._node, {})
        else:
            node = self.detach().clone()._node  # type: ignore[attr-defined]
        result = wrap(node).requires_grad_(self.requires_grad)
        result.__class__, memo[id(self)] = type(self), result
        source, target = self._node.storage, result._node.storage
        fits = source.value.spec.layout.holds(target.value.spec.layout)
        if fits and source.value.spec.gathered_on_use and not target.value.spec.gathered_on_use:
            ShardedParameter(target, source.parameter.layout, copy.deepcopy(source.parameter.unit, memo))
        if not is_parameter and self.grad is not None:
            result.grad = copy.deepcopy(self.grad, memo)
        result.__dict__.update(copy.deepcopy({k: v for k, v in self.__dict__.items() if k != "_node"}, memo))
        return result

    @property
    def data(self) -> "Tensor":
        return _data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Tensor):
            spec = self._node.current().spec
            same = value.shape == self.shape
            value = uploaded(
                value,
                spec.pool,
                spec.layout.reduced() if same else Layout.replicated(spec.layout.mesh, value.shape),
            )
        if value.shape != self.shape and isinstance(self, torch.nn.Parameter):
            unplaced.add(self)
        _data.__set__(self, value)
        if self._node.current().spec.gathered_on_use:
            self._node.storage.parameter.pass_to(value._node)
        self._node = value._node

    def requires_grad_(self, mode: bool = True) -> "Tensor":
        super().requires_grad_(mode)
        if mode and self.is_leaf and not internals.gradient_hooks(self):
            keeping = _keeping(layout_of(self).reduced(), self._node.storage.value.pool)
            internals.set_own_gradient_hooks(self, keeping)
        return self

    def new_tensor(self, data: Any, **options: Any) -> torch.Tensor:  # type: ignore[override]
        data = data.to_torch() if isinstance(data, Tensor) else data
        return torch.empty(0, dtype=self.dtype).new_tensor(data, **options)

    def new(self, *args: Any, **options: Any) -> torch.Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=self.dtype).new(*args, **options)

    def share_memory_(self) -> "Tensor":
        raise RuntimeError("An onemesh tensor has no memory in this process to share: use .to_torch().")


def _fetch(node: Node) -> Future[torch.Tensor]:
    return transfers.fetch(fully_reduced(node), lambda whole: whole)


def _fetch_number(node: Node) -> Any:
    return transfers.fetch_number(fully_reduced(node))


def wrap(node: Node) -> Tensor:
    spec = (node.value or node.current()).spec
    if (arguments := spec.wrapping) is None or node.offset:
        arguments = (Tensor, spec.shape, spec.strides, node.offset, None, spec.dtype, *WRAPPER_OPTIONS)
        if not node.offset:
            spec.wrapping = arguments
    tensor = make_wrapper(*arguments)
    forbid_memory_access(tensor)
    if spec.bits:
        internals.set_lazy_bits(tensor, spec.bits)
    tensor._node = node
    return tensor


def layout_of(tensor: Tensor) -> Layout:
    if (value := tensor._node.value) is None:
        with lock:
            value = tensor._node.current()
    return value.spec.layout


def shown_layout(tensor: Tensor) -> Layout:
    """The layout that users see: a parameter that stays gathered counts as gathered."""
    spec = tensor._node.current().spec
    parameter = tensor._node.storage.parameter if spec.gathered_on_use else None
    return parameter.layout if parameter and parameter.unit.kept else spec.layout


def spec_for(tensor: torch.Tensor, pool: Pool, layout: Layout) -> Spec:
    return spec_of(pool, layout, tensor.dtype, dense_strides(tensor.shape, tensor.stride()))


def uploaded(tensor: torch.Tensor, pool: Pool, layout: Layout) -> Tensor:
    """A plain tensor's value in a layout, outside autograd."""
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(
            "Only a dense tensor that holds values can be distributed, not a meta, sparse or quantized one."
        )
    pool.attach((layout := layout.present()).mesh)
    spec = spec_for(tensor, pool, layout.reduced())
    value: Value = transfers.upload(tensor.detach(), spec, spec.layout)  # type: ignore[assignment]
    return wrap(Storage(transfers.move(value, layout) if layout.partial else value))


def redistributed(tensor: torch.Tensor, layout: Layout, pool: Pool | None = None) -> Tensor:
    """A differentiable copy in exactly this layout. A plain tensor needs the `pool` to go to."""
    return _Redistribute.apply(tensor, layout.present(), pool)


def gradient_in(gradient: torch.Tensor, layout: Layout, pool: Pool) -> torch.Tensor:
    """A gradient in its tensor's layout. A reduction that changes no box stays pending: more may be added."""
    if isinstance(gradient, Tensor) and layout_of(gradient).reduced().holds(layout.present()):
        return gradient
    return gradient if internals.is_transformed(gradient) else redistributed(gradient, layout, pool)


def _keeping(layout: Layout, pool: Pool) -> Callable[[torch.Tensor | None], torch.Tensor | None]:
    @unserializable_hook
    def hook(gradient: torch.Tensor | None) -> torch.Tensor | None:
        fits = gradient is not None and gradient.shape == layout.shape
        return gradient_in(gradient, layout, pool) if fits else gradient  # type: ignore[arg-type]

    return hook


def as_plain(gradient: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The gradient of a plain tensor on this device."""
    return gradient.cpu().to(device) if isinstance(gradient, Tensor) else gradient


@unserializable_hook
def _fetched_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return gradient.cpu() if isinstance(gradient, Tensor) else gradient


def keep_gradient_plain(tensor: torch.Tensor) -> None:
    device = tensor.device

    @unserializable_hook
    def to_device(gradient: torch.Tensor | None) -> None:
        """In place, since a hook may not return a gradient on another device than it was given."""
        if gradient is not None and gradient.device != device:
            gradient.data = gradient.data.to(device)

    if _fetched_gradient not in internals.gradient_hooks(tensor):
        tensor.register_hook(_fetched_gradient)
        if not tensor.is_cpu:
            tensor.register_hook(to_device)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, layout: Layout, pool: Pool | None) -> Tensor:
        if not isinstance(tensor, Tensor):
            assert pool is not None
            ctx.source, ctx.device = None, tensor.device
            return uploaded(tensor, pool, layout)
        ctx.source = tensor._node.current().spec
        return wrap(
            Storage(rescue.reading(tensor._node, lambda node: transfers.move(node.current(), layout)))
        )

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        source = ctx.source
        return (
            as_plain(gradient, ctx.device)
            if source is None
            else gradient_in(gradient, source.layout.reduced(), source.pool),
            None,
            None,
        )


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> torch.Tensor:
        ctx.source = tensor._node.current().spec
        return tensor.to_torch()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient_in(gradient, ctx.source.layout.reduced(), ctx.source.pool)
