"""For the length of a module's call, its tensors lie where the module needs them. The caller's stay as they are."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from onemesh.layout.layout import Layout
from onemesh.parallel.containers import Contents
from onemesh.tensors.aliases import Mirror, aliased
from onemesh.tensors.storage import lock
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat import internals, notices

_usual: Any = torch.Tensor
_OWN = frozenset(("_node", "_original", "_layout", "_made_by", "_in_use", "_is_param"))


class Argument(Tensor):
    """Stands for the caller's tensor, in another layout.

    Being an alias, it shares the values. What belongs to the object instead, such as its shape, hooks, attributes
    and whether it needs a gradient, is asked of the original and done to it.
    """

    _original: torch.Tensor
    _layout: Layout
    _made_by: object  # its `grad_fn`, until a write with a gradient gives it another
    _in_use: bool

    @staticmethod
    def of(original: torch.Tensor, layout: Layout, like: Tensor | None = None) -> "Argument":
        self: Any = aliased(original, layout, like)
        self.__class__ = _class_for(type(original))
        vars(self).update({name: value for name, value in vars(original).items() if name not in _OWN})
        self._original, self._layout, self._made_by = original, layout, self.grad_fn
        return self

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name not in _OWN and not hasattr(type(self), name):
            setattr(self._original, name, value)

    def return_gradient(self) -> None:
        """A mirror carries a write's values over to the plain tensor, but not how they were computed."""
        if isinstance(mirror := self._node, Mirror) and self.grad_fn not in (None, self._made_by):
            self._made_by = self.grad_fn
            with torch.enable_grad():
                self._original.copy_(self.cpu())
            mirror.note_equal()

    def _change(self, change: Callable[[torch.Tensor], object]) -> "Argument":
        self.return_gradient()
        change(original := self._original)
        if original.shape != self._layout.shape:
            whole = Layout.replicated(self._layout.mesh, original.shape)
            self._layout = layout_of(original).on(whole.mesh) if isinstance(original, Tensor) else whole
        with torch.enable_grad():
            fresh = aliased(original, self._layout)
        internals.swap_natives(self, fresh)
        self._node, fresh._node = fresh._node, self._node
        self._made_by = self.grad_fn
        return self

    def _set_requires_grad(self, mode: bool) -> None:
        self._change(lambda original: setattr(original, "requires_grad", mode))

    def _set_data(self, value: torch.Tensor) -> None:
        value = (
            value if isinstance(self._original, Tensor) else value.detach().cpu().to(self._original.device)
        )
        self._change(lambda original: setattr(original, "data", value))

    requires_grad = property(_usual.requires_grad.__get__, _set_requires_grad)
    data = property(_usual.data.__get__, _set_data)
    grad = property(
        lambda self: None if internals.tracing() else self._original.grad,
        lambda self, gradient: setattr(self._original, "grad", gradient),
    )

    def _in_graph(self) -> torch.Tensor:
        """The original, through which all of this tensor's gradient flows from now on."""
        if isinstance(self._node, Mirror) and self.grad_fn not in (None, self._made_by):
            self._change(lambda original: None)
        return self._original

    def retain_grad(self) -> None:
        self._in_graph().retain_grad()

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> RemovableHandle:
        return self._in_graph().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
        return self._original.register_post_accumulate_grad_hook(hook)

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._original.__deepcopy__(memo)


@functools.cache
def _class_for(kind: type[torch.Tensor]) -> type[Argument]:
    """A module can tell the user's kind of tensor, and call its methods. Results are ordinary tensors."""
    if kind is torch.Tensor or issubclass(kind, Tensor | torch.nn.Parameter):
        return kind if issubclass(kind, Argument) else Argument
    return types.new_class(kind.__name__, (Argument, kind))


def _delegate(name: str) -> None:
    def method(self: Argument, *args: object, **kwargs: object) -> Argument:
        return self._change(lambda original: getattr(original, name)(*args, **kwargs))

    setattr(Argument, name, method)


for _name in "as_strided detach requires_grad resize squeeze swapaxes swapdims t transpose unsqueeze".split():  # noqa: SIM905
    _delegate(f"{_name}_")


def _callers(tensor: torch.Tensor) -> torch.Tensor:
    """Where threads share a container, one may have taken up a substitute that another has since withdrawn."""
    while isinstance(tensor, Argument) and not tensor._in_use:
        tensor = tensor._original
    return tensor


class Substitution:
    """Has `substitutes[id(tensor)]` in the place of a call's tensors. `kwargs` is not the caller's own dict."""

    def __init__(self, contents: Contents, substitutes: Mapping[int, Argument], kwargs: object) -> None:
        self._contents, self._substitutes = contents, substitutes
        self._in_callers = contents.mutable_but(kwargs)
        self._saves = notices.generator.saves
        self._hooks: list[RemovableHandle] = []

    def begin(self) -> Any:
        """Gives the call's arguments."""
        with lock:
            for substitute in self._substitutes.values():
                substitute._in_use = True
            return self._contents.replace(self._substitutes)

    def _restore(self) -> None:
        with lock:
            for substitute in self._substitutes.values():
                substitute._in_use = False
            if self._in_callers:
                self._contents.replace({id(x): _callers(x) for x in self._substitutes.values()})

    def end(self, result: object) -> None:
        self._restore()
        mirrored = [x for x in self._substitutes.values() if not isinstance(x._original, Tensor)]
        for substitute in mirrored:
            substitute.return_gradient()
        checkpointed = self._saves != notices.generator.saves
        if checkpointed and self._in_callers and mirrored and not internals.transforms_active():
            # A checkpointed function reads the containers again, and plain tensors would draw other random numbers.
            for tensor in Contents(result).tensors:
                if isinstance(tensor, Tensor) and tensor.grad_fn and not isinstance(tensor, Argument):
                    self._hooks.append(tensor.grad_fn.register_prehook(self._during_backward))

    def _during_backward(self, _: object) -> None:
        self.begin()
        internals.after_backward(self._restore)
        if not internals.keeps_graph():
            internals.after_backward(self._unhook)

    def _unhook(self) -> None:
        """A container may hold the result, and no collector sees a cycle through autograd's graph."""
        while self._hooks:
            self._hooks.pop().remove()
