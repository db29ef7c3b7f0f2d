"""For the length of a module's call, its tensors lie where the module needs them. The caller's stay as they are."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from onemesh.layout.layout import Layout
from onemesh.parallel.containers import Contents
from onemesh.tensors.aliases import Mirror, aliased
from onemesh.tensors.storage import lock
from onemesh.tensors.tensor import Tensor, layout_of
from onemesh.torch_compat import internals

_usual: Any = torch.Tensor


class Argument(Tensor):
    """Stands for the caller's tensor, in another layout.

    Being an alias, it shares the values. What belongs to the object instead, such as its shape, its hooks and
    whether it needs a gradient, is asked of the original and done to it.
    """

    _original: torch.Tensor
    _layout: Layout
    _made_by: object  # its `grad_fn`, until a write with a gradient gives it another
    _in_use: bool

    @staticmethod
    def of(original: torch.Tensor, layout: Layout, like: Tensor | None = None) -> "Argument":
        self: Any = aliased(original, layout, like)
        self.__class__ = Argument
        self._original, self._layout, self._made_by = original, layout, self.grad_fn
        return self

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

    def retain_grad(self) -> None:
        self.return_gradient()
        self._original.retain_grad()

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._original.__deepcopy__(memo)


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
        if self._in_callers and mirrored and not internals.transforms_active():
            # A checkpointed function reads the containers again, and plain tensors would draw other random numbers.
            for tensor in Contents(result).tensors:
                if isinstance(tensor, Tensor) and tensor.grad_fn and not isinstance(tensor, Argument):
                    tensor.grad_fn.register_prehook(self._during_backward)

    def _during_backward(self, _: object) -> None:
        self.begin()
        internals.after_backward(self._restore)
