"""A solver's passes over its vectors. Each is one generated loop or, failing that, torch ops."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from onemesh.devices.kernel_cache import NoCompiler
from onemesh.science.expressions import for_each
from onemesh.science.expressions.printer import Printer
from onemesh.science.expressions.program import evaluate
from onemesh.science.expressions.tracing import Symbol, Tracer


class Fused:
    """Vector updates and dot products in one pass. `fused[tensor]` is a symbol for the tensor's entries."""

    def __init__(self, is_local: bool = True) -> None:
        """If it `is_local`, its vectors are plain, flat and contiguous."""
        self._tracer, self._is_local = Tracer(), is_local
        self._tensors: list[Tensor] = []

    def __getitem__(self, tensor: Tensor) -> Symbol:
        return self._tracer.load(self._number(tensor))

    def bind(
        self,
        writes: Sequence[tuple[Tensor, Symbol]] = (),
        dots: Sequence[tuple[Symbol, Symbol]] = (),
        sums: Tensor | None = None,
    ) -> Callable[[], None]:
        """A call that reads the tensors as they then stand. Dot products conjugate their first factor."""
        results = [value for _, value in writes] + [factor for pair in dots for factor in pair]
        program, _ = self._tracer.finish(results)
        targets, tensors = [self._number(target) for target, _ in writes], self._tensors
        vector = next(tensor for tensor in tensors if tensor.ndim)
        if self._is_local and (vector.is_cpu or not vector.is_complex()):
            printer = Printer()
            names = printer.emit(program, lambda k, _: f"a{k}[{'i' if tensors[k].ndim else 0}]", str)
            lines = printer.lines + [f"a{k}[i] = {name};" for k, name in zip(targets, names)]
            factors = names[len(writes) :]
            lines += [add_dot(k, factors[2 * k], factors[2 * k + 1], vector.dtype) for k in range(len(dots))]
            arrays = {f"a{k}": tensor for k, tensor in enumerate(tensors)}
            with contextlib.suppress(NoCompiler):
                return loop("\n".join(lines), len(vector), arrays, sums, vector.dtype)

        def by_torch_ops() -> None:
            values = evaluate(program, lambda k, _: tensors[k], [], vector.dtype)
            if sums is not None:
                pairs = zip(values[len(writes) :: 2], values[len(writes) + 1 :: 2])
                found = torch.stack([dot(a, b) for a, b in pairs])
                sums.copy_(found if self._is_local else found.cpu())
            for k, value in zip(targets, values):
                tensors[k].copy_(value)

        return by_torch_ops

    def _number(self, tensor: Tensor) -> int:
        if not any(known is tensor for known in self._tensors):
            self._tensors.append(tensor)
        return next(k for k, known in enumerate(self._tensors) if known is tensor)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.vdot(a, b) if a.ndim == 1 else (a.conj() * b).sum()


def loop(
    body: str, count: int, arrays: Mapping[str, Tensor], sums: Tensor | None, dtype: torch.dtype
) -> Callable[[], None]:
    """As `for_each.bind`, with the C type of `dtype` as `value`, and sums that may be complex."""
    doubles = torch.view_as_real(sums).view(-1) if sums is not None and sums.is_complex() else sums
    return for_each.bind(body, count, arrays, doubles, f"typedef {for_each.C_TYPES[dtype]} value;")


def add_dot(k: int, a: str, b: str, dtype: torch.dtype) -> str:
    """C that adds the conjugate of a, times b, to sum k."""
    if not dtype.is_complex:
        return f"sum{k} += (double){a} * {b};"
    a_re, a_im, b_re, b_im = (f"(double)__{part}__ {name}" for name in (a, b) for part in ("real", "imag"))
    real, imaginary = f"{a_re} * {b_re} + {a_im} * {b_im}", f"{a_re} * {b_im} - {a_im} * {b_re}"
    return f"sum{2 * k} += {real}; sum{2 * k + 1} += {imaginary};"
