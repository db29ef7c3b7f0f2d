"""The private side of torch's tensors, ops, autograd and modules."""

import functools
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
no_torch_function = torch._C._disabled_torch_function_impl
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass

# Our tensors carry a dispatch key that lies above autograd and autocast and has no kernels in torch. It lets
# us catch a few ops whole, without the cost that `__torch_function__` adds to every op and attribute.
_CATCHING = "DeferredInit"
_catching_key = torch._C._dispatch_key_parse(_CATCHING)
CATCHING_KEYS = torch._C.DispatchKeySet(_catching_key)
# What `make_wrapper` takes after the dtype. To name the last by its keyword takes a fifth longer.
WRAPPER_OPTIONS = (torch.strided, None, False, False, None, False, False, CATCHING_KEYS)
_libraries: list[torch.library.Library] = []
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_OWN_HOOK = -1  # torch numbers hooks from 0


# Ops


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def op_names() -> list[str]:
    """The name of every aten op, without overloads."""
    names = torch._C._dispatch_get_all_op_names()
    return sorted({name[6:].partition(".")[0] for name in names if name.startswith("aten::")})


def op_named(name: str) -> OpOverload:
    """An aten op, from "name" or "name.overload"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def only_on_cpu(key: str) -> frozenset[str]:
    """The aten ops, as "aten.name.overload", that have a kernel for the CPU and none for this dispatch key."""
    having = torch._C._dispatch_get_registrations_for_dispatch_key
    # Not by the kernel that dispatch would find: a structured op has one for every device, which only calls on.
    others = (key, "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    names = set(having("CPU")).difference(*map(having, others))
    ops = (name.removeprefix("aten::") for name in names if name.startswith("aten::"))
    return frozenset(f"aten.{op}" if "." in op else f"aten.{op}.default" for op in ops)


def in_place_ops_with_operands() -> list[str]:
    """The differentiable aten ops that write to their first tensor from others, as "name.overload"."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("Autograd")
    found = []
    for name in (name[6:] for name in names if re.fullmatch(r"aten::[a-z]\w*_(\.\w+)?", name)):
        op = op_named(name)
        kinds = [str(argument.type) for argument in schema(op).arguments]
        if kinds[0] == "Tensor" and "Tensor" in kinds[1:] and torch.Tag.inplace_view not in op.tags:
            found.append(name)
    return found


def is_dispatched(op: OpOverload) -> bool:
    """False for the overloads that only TorchScript has."""
    return torch._C._dispatch_has_kernel(op.name())


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines the op only in terms of others."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if not (is_dispatched(op) and has(op.name(), "CompositeImplicitAutograd")):
        return False
    return not (torch.Tag.pointwise in op.tags and has(op.name(), "CPU"))  # such as `silu_backward`


def decompose(op: OpOverload, *args: object, **kwargs: object) -> Any:
    """Run a composite op's own definition, not the Python one that tracing may have put in its place."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(op: OpOverload) -> Callable[..., object] | None:
    """The op in terms of others: the definition that torch itself runs, or else the one for compilers."""
    from torch._decomp import decomposition_table

    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeExplicitAutograd"):
        return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    return decomposition_table.get(op)


def unwrapped(function: Callable[..., object]) -> Callable[..., object]:
    """An op without its Python wrapper; any other function as it is."""
    return function._op if isinstance(function, OpOverload) else function


def custom_op_function(op: OpOverload, device_type: str) -> Callable[..., object] | None:
    """The Python function that an op made by `torch.library.custom_op` runs on a kind of device."""
    if (definition := torch._library.custom_ops._maybe_get_opdef(op)) is None:
        return None
    kind = next((kind for kind in (device_type, None) if kind in definition._backend_fns), "")
    if kind == "" or kind in definition._disabled_kernel:
        return definition._init_fn
    return inspect.getclosurevars(inspect.unwrap(definition._backend_fns[kind])).nonlocals["fn"]


def custom_op_overload(op: Any) -> OpOverload:
    return getattr(op, "_opoverload", op)


def kernel_table(op: OpOverload) -> str:
    return torch._C._dispatch_dump(op.name())


def python_kernel(op: OpOverload, device_type: str, table: str) -> Callable[..., object] | None:
    """What calls an op's own kernel, past all other dispatch, if Python registered that kernel."""
    general = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    for key in (device_type.upper(), *general, "CPU", "CUDA"):
        if line := re.search(rf"^{key}(\[alias\])?: .*", table, re.MULTILINE):
            compiled = re.search(r"\.(cpp|cc|cu|h):\d", line[0])
            return None if compiled else functools.partial(op._op_dk, torch._C._dispatch_key_parse(key))
    return None


# Dispatch


def catch_whole(name: str, kernel: Callable[..., object]) -> None:
    """Run `kernel(usual, *args)` for an aten op on our tensors. `usual(*args)` is torch's own way on."""
    if not _libraries:
        _libraries.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten"))
        _libraries[0].fallback(torch.library.fallthrough_kernel, _CATCHING)
    op = op_named(name)
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name.partition(".")[0])

    def uncaught(*args: object, **kwargs: object) -> object:
        with torch._C._SetExcludeDispatchKeyGuard(_catching_key, True):
            return op(*args, **kwargs)

    def caught(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
        if takes_numbers:  # `redispatch` would refuse the 2 of `x.mul_(2)`, which the schema calls a tensor.
            return kernel(uncaught, *args, **kwargs)
        below = keys.remove(_catching_key)
        return kernel(lambda *a, **k: op.redispatch(below, *a, **k), *args, **kwargs)

    _libraries[1].impl(name, caught, _CATCHING, with_keyset=True)


def catching() -> AbstractContextManager[object]:
    """Inside `__torch_dispatch__`, catch ops whole again."""
    return torch._C._SetExcludeDispatchKeyGuard(_catching_key, False)


@contextmanager
def usual_dispatch() -> Iterator[None]:
    """Inside `__torch_dispatch__`, let plain tensors have their lazy conjugation and negation again."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
        yield


def below_autograd(op: OpOverload, *args: object, **kwargs: object) -> Any:
    """Hand a composite op to `__torch_dispatch__` whole. For calls that need no gradient."""
    with torch._C._AutoDispatchBelowAutograd(), torch._C._SetExcludeDispatchKeyGuard(_catching_key, True):
        return op(*args, **kwargs)


def watching(watch: Callable[[OpOverload, Sequence[Any], Any], None]) -> AbstractContextManager[object]:
    """Inside the block, call `watch(op, args, result)` after each op."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(
            self,
            func: OpOverload,
            _: object,
            args: Sequence[object] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            result = func(*args, **(kwargs or {}))
            watch(func, args, result)
            return result

    return Watching()


@contextmanager
def without_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


# Tensors


# Native code that asks such a tensor for its memory gets an error, rather than a null pointer.
forbid_memory_access: Callable[[torch.Tensor], None] = torch._C._set_throw_on_mutable_data_ptr


def flattened(tree: object) -> tuple[list[Any], object]:
    """The leaves and the structure, also of named tuples and of the classes that are registered with torch."""
    return torch.utils._pytree.tree_flatten(tree)


def tree_mapped(function: Callable[..., object], *trees: object) -> Any:
    return torch.utils._pytree.tree_map(function, *trees)


def lazy_bits(tensor: torch.Tensor) -> int:
    """1 for a pending conjugation, plus 2 for a pending negation."""
    return tensor.is_conj() + 2 * tensor.is_neg()


def set_lazy_bits(tensor: torch.Tensor, bits: int) -> None:
    torch._C._set_conj(tensor, bool(bits & 1))
    torch._C._set_neg(tensor, bool(bits & 2))


def with_lazy_bits(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    """A view with a pending conjugation (1), negation (2), or both."""
    tensor = torch.ops.aten._conj(tensor) if bits & 1 else tensor
    return torch.ops.aten._neg_view(tensor) if bits & 2 else tensor


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def write_count(leaf: object) -> int:
    """A tensor's `version`, or 0 for anything that has none."""
    return leaf._version if isinstance(leaf, torch.Tensor) and not leaf.is_inference() else 0


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What autograd takes a tensor to be a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def base_is_named(view: torch.Tensor) -> bool:
    """Whether the program has a reference to a view's base, other than through the view."""
    unnamed = torch.empty(1, device="cpu").view(1)
    return sys.getrefcount(view._base) > sys.getrefcount(unnamed._base)


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and not is_transformed(tensor) and not tensor.is_nested


def storage_key(tensor: torch.Tensor) -> int:
    """The same for plain tensors that share a storage, also on the meta device."""
    return tensor.untyped_storage()._cdata


def storage_holders(tensor: torch.Tensor) -> int:
    """How many tensors share a plain tensor's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def holders(tensor: torch.Tensor) -> int:
    """How many native objects refer to a tensor: its views, nodes of autograd, a parameter whose gradient it is."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


def swap(a: torch.Tensor, b: torch.Tensor) -> None:
    """As `torch.utils.swap_tensors`, but also while an old autograd graph still refers to `a`."""
    swap_natives(a, b)
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    # Hooks are listed on the Python object but called by the native one, which learns of them by assignment.
    for name in _HOOKS:
        if (hooks := getattr(a, name)) is not None:
            setattr(a, name, hooks)


def swap_natives(a: torch.Tensor, b: torch.Tensor) -> None:
    """Python's references to `a` and `b` change places. Native ones do not."""
    torch._C._swap_tensor_impl(a, b)


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    """The order in memory that torch's kernels read off a tensor's strides."""
    return torch._prims_common.suggest_memory_format(tensor)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """What the arguments of `Tensor.to` say: device, dtype, `non_blocking` and memory format."""
    return torch._C._nn._parse_to(*args, **kwargs)


def print_options() -> "torch._tensor_str.__PrinterOptions":
    return torch._tensor_str.PRINT_OPTS


def summarised() -> AbstractContextManager[object]:
    """Print every tensor as torch prints a large one."""
    return torch._tensor_str.printoptions(threshold=0)


# Autograd and transforms


def gradient_hooks(tensor: torch.Tensor) -> Sequence[Callable[..., object]]:
    return list((tensor._backward_hooks or {}).values())


def remove_gradient_hooks(tensor: torch.Tensor, module: str) -> None:
    """Those that are defined in `module`."""
    hooks = tensor._backward_hooks or {}
    for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", None) == module]:
        del hooks[key]


def set_own_gradient_hooks(
    leaf: torch.Tensor, computed: Callable[..., object], accumulated: Callable[..., None] | None = None
) -> None:
    """In the place of any set so before. `computed` follows the user's hooks, and `accumulated` comes before theirs."""
    wanted, leaf.requires_grad = leaf.requires_grad, True
    for name, hook in zip(_HOOKS, (computed, accumulated)):
        if hook is not None:
            if getattr(leaf, name) is None:
                setattr(leaf, name, OrderedDict())
            hooks = getattr(leaf, name)
            others = {key: other for key, other in hooks.items() if key != _OWN_HOOK}
            hooks.clear()
            hooks.update({**others, _OWN_HOOK: hook} if hook is computed else {_OWN_HOOK: hook, **others})
    leaf.requires_grad = wanted


def are_unhooked_leaves(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether all are leaves, and have no gradient hooks but our own."""
    for tensor in tensors:
        before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        if (before and len(before) > (_OWN_HOOK in before)) or (after and len(after) > (_OWN_HOOK in after)):
            return False
    return all(tensor.is_leaf for tensor in tensors)


def has_accumulator_hooks(leaf: torch.Tensor) -> bool:
    """Whether the node of autograd that sets a leaf's gradient has hooks. They show only by adding one."""
    node: Any = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2


def saves_tensors(node: object) -> bool:
    """Whether a node of autograd keeps tensors, which its backward pass frees."""
    return any(name.startswith("_raw_saved_") for name in dir(node))


def has_foreign_step_hooks(optimizer: Any) -> bool:
    module = sys.modules[Optimizer.__module__]
    shared = (*module._global_optimizer_pre_hooks.values(), *module._global_optimizer_post_hooks.values())
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own) or not all(
        str(getattr(hook, "__module__", "")).startswith("onemesh.") for hook in shared
    )


def note_step(optimizer: Any) -> None:
    """Tell an optimizer's schedulers that it has taken a step."""
    if "step" in vars(optimizer):
        optimizer._opt_called = True


def convert_given_gradients(convert: Callable[[object, torch.Tensor], torch.Tensor]) -> None:
    """Patch `backward` and `grad` to use `convert(output, gradient)`. No hook runs early enough for that."""
    usual = torch.autograd._make_grads

    @functools.wraps(usual)
    def make_grads(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(outputs, usual(outputs, *args, **kwargs))
        return tuple(None if gradient is None else convert(output, gradient) for output, gradient in pairs)

    torch.autograd._make_grads = make_grads


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` when it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    """The running backward pass, or -1."""
    return torch._C._current_graph_task_id()


MODULE_CALL = (
    torch.nn.Module._call_impl.__code__
)  # Each call of a module has a frame of this, with it as `self`.


def submodules(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """The module's own dictionary of its children."""
    return module._modules


def next_node_number() -> int:
    """Autograd numbers this thread's nodes as it makes them."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def running_node_number() -> int | None:
    """That of the node which a backward pass is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def keeps_graph() -> bool:
    """Inside a backward pass: whether it was given `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def transforms_active() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad_active()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether this is the wrapper that vmap, or another function transform, puts round a tensor."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_functorch_wrapped_tensor(tensor)


def untransformed(tensor: object) -> object:
    """The tensor inside the wrappers of function transforms."""
    while isinstance(tensor, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def tracing() -> bool:
    """Whether torch.compile is looking at tensors, for their metadata alone."""
    return torch._guards.TracingContext.try_get() is not None


# Modules


def state_metadata(state: object) -> dict[str, dict[str, object]] | None:
    """What a module's `state_dict` says of each submodule beside its entries, such as its version."""
    return getattr(state, "_metadata", None)


def set_state_metadata(state: Any, metadata: object) -> None:
    if metadata is not None:
        state._metadata = metadata


def defaults_to_foreach(module: object) -> bool:
    """Whether this is the Python module of an optimizer of torch's that uses `_foreach` ops on a GPU unasked."""
    return hasattr(module, "_default_to_fused_or_foreach") and module is not sys.modules[Optimizer.__module__]


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Those that run before it."""
    return list(module._forward_pre_hooks.values())


def remove_forward_hooks(module: torch.nn.Module, kinds: tuple[type, ...]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kinds)]:
            flags = module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called
            for table in (hooks, *flags):
                table.pop(key, None)


def drop_forward_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()
