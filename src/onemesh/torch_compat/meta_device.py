"""Reports what is done to the meta tensors of a model, of which torch itself keeps no trace.

A watched tensor carries a dispatch key that torch does not use, as do its views, its `.data` and all that is
computed from it. So ops on other tensors cost nothing, and neither do those of FakeTensor or of our own planning.
A tensor is watched once a factory makes it under `torch.device("meta")`, it is moved there, or a module registers it.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext, _device_constructors

_KEY_NAME = "TESTING_ONLY_GenericWrapper"  # It lies above autograd, so that ops arrive whole.
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
_IS_META = torch.Tensor.is_meta.__get__  # type: ignore[attr-defined]
_SKIPPED_ON_META = ("trunc_normal_", "orthogonal_", "dirac_", "sparse_")
_listeners: list["Listener"] = []

OpOverload = torch._ops.OpOverload
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Listener(Protocol):
    def op(self, op: OpOverload, args: Args, kwargs: Kwargs, result: object) -> None:
        """An op has run on a watched tensor."""

    def factory(self, function: Function, args: Args, kwargs: Kwargs, result: torch.Tensor) -> None:
        """`function` has made a watched tensor, from no other."""

    def initialiser(self, function: Function, tensor: torch.Tensor, args: Args, kwargs: Kwargs) -> None:
        """A function of `torch.nn.init` has done nothing, because its tensor is on the meta device."""

    def asked(self, frame: types.FrameType) -> None:
        """The code in this frame has read `is_meta`, and may do less than it would on a real device."""


class _Keyed(torch.Tensor):
    """Only a subclass can be made with a further key. A plain tensor gets the key from it through `.data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> object:
        return NotImplemented


def is_watched(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_KEY)


def is_plain_meta(leaf: object) -> bool:
    """Whether this is a meta tensor whose storage, shape and strides say all about it."""
    if not isinstance(leaf, torch.Tensor) or nn.parameter.is_lazy(leaf) or not leaf.is_meta:
        return False
    wraps = torch._C._dispatch_keys(leaf).has(torch._C.DispatchKey.Python) or torch._is_functional_tensor(
        leaf
    )
    wraps = wraps or torch._C._functorch.is_functorch_wrapped_tensor(leaf)
    return leaf.layout == torch.strided and not (wraps or leaf.is_nested or leaf.is_quantized)


def unwatched() -> Any:
    """A block in which nothing is reported."""
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


def _is_reporting() -> bool:
    """False inside an op that is reported as a whole, and inside any `__torch_dispatch__`."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(_KEY)


def watch(tensor: torch.Tensor) -> None:
    if is_watched(tensor) or tensor.is_conj() or tensor.is_neg():
        return
    _watch_ops()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        with torch.inference_mode(tensor.is_inference()), unwatched():
            keyed = torch.Tensor._make_wrapper_subclass(
                _Keyed, (0,), dtype=tensor.dtype, device=tensor.device, _extra_dispatch_keys=_KEYS
            )
            with torch._C._DisableTorchDispatch():
                keyed.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        tensor.data = keyed


def report_to(listener: Listener) -> None:
    """Patch torch. This is done once."""
    _listeners.append(listener)
    _watch_factories(listener)
    for name in _SKIPPED_ON_META:
        _watch_initialiser(getattr(nn.init, name), listener)
    nn.modules.module.register_module_parameter_registration_hook(_registered)
    nn.modules.module.register_module_buffer_registration_hook(_registered)


def _registered(module: nn.Module, name: str, tensor: Any) -> None:
    if not is_dynamo_compiling() and is_plain_meta(tensor) and _is_reporting():
        watch(tensor)


def _may_share_data(a: torch.Tensor, b: torch.Tensor) -> bool:
    """torch would refuse `a.data = b` where only one has the key."""
    keys = [torch._C._dispatch_keys(tensor) | _KEYS for tensor in (a, b)]
    return type(b) is _Keyed or keys[0] == keys[1]


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


@functools.cache
def _watch_ops() -> None:
    """A kernel for each op, since torch cannot call a Python fallback under a dispatch mode."""

    def reported(namespace: str, name: str, /, *args: object, **kwargs: object) -> object:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        with torch._C.DisableTorchFunction():
            with unwatched():
                result = op(*args, **kwargs)
            with torch._C._DisableTorchDispatch():
                _listeners[0].op(op, args, kwargs, result)
        return result

    _library("_").fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    _library("aten").impl("_has_compatible_shallow_copy_type", _may_share_data, _KEY_NAME)
    # `Parameter(x)` and `as_subclass` need a result of `detach` or `alias` that Python has not seen.
    passed = {"aten::_has_compatible_shallow_copy_type", "aten::detach", "aten::alias"}
    for qualified in set(torch._C._dispatch_get_all_op_names()) - passed:
        namespace, _, name = qualified.partition("::")
        _library(namespace).impl(name, functools.partial(reported, namespace, name), _KEY_NAME)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_KEY)


def _watch_factories(listener: Listener) -> None:
    def report(function: Function, args: Args, kwargs: Kwargs, result: Any) -> None:
        if _is_reporting() and is_plain_meta(result) and not is_watched(result):
            with torch._C.DisableTorchFunction():
                listener.factory(function, args, kwargs, result)

    usual = DeviceContext.__torch_function__

    @functools.wraps(usual)
    def in_context(self: Any, func: Function, types: object, args: Args = (), kwargs: Any = None) -> object:
        result = usual(self, func, types, args, kwargs)
        if is_dynamo_compiling():
            return result
        if func in _device_constructors():
            report(func, args, kwargs or {}, result)
        elif result is True and func == _IS_META:
            listener.asked(sys._getframe(1))
        return result

    DeviceContext.__torch_function__ = in_context  # type: ignore[method-assign]

    to_copy, scalar_tensor = torch.ops.aten._to_copy.default, torch.ops.aten.scalar_tensor.default
    copied = torch.library.get_kernel(to_copy, "Meta")

    def kernel(op: Function, keys: torch.DispatchKeySet, *args: object, **kwargs: Any) -> object:
        with torch._C.DisableTorchFunction():
            result = copied.call_boxed(keys, *args, **kwargs) if op is to_copy else torch.empty((), **kwargs)
        report(op, args, kwargs, result)
        return result

    # These are behind `x.to("meta")`, and the 1 of `x[0] = 1`.
    for op in (to_copy, scalar_tensor):
        _library("aten").impl(
            op, functools.partial(kernel, op), "Meta", with_keyset=True, allow_override=True
        )


def _watch_initialiser(function: Any, listener: Listener) -> None:
    """Its code is replaced rather than its name, which other modules may have imported already."""
    usual = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    functools.update_wrapper(usual, function)
    del usual.__wrapped__  # type: ignore[attr-defined]

    def reported(tensor: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        result = usual(tensor, *args, **kwargs)
        if not is_dynamo_compiling() and is_plain_meta(tensor):
            listener.initialiser(usual, tensor, args, kwargs)
        return result

    def forward(*args: object, _reported: Function = reported, **kwargs: object) -> object:
        return _reported(*args, **kwargs)

    function.__code__, function.__kwdefaults__ = forward.__code__, forward.__kwdefaults__
    function.__wrapped__ = usual


def name_of(op: OpOverload) -> str:
    return op._schema.name


def written(op: OpOverload) -> dict[str, tuple[int, bool]]:
    """The arguments that an op writes to, by name: the place of each, and whether it is an `out=`."""
    arguments = enumerate(op._schema.arguments)
    return {a.name: (place, a.is_out) for place, a in arguments if a.alias_info and a.alias_info.is_write}
