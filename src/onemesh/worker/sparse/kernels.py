"""The passes over memory that a solver makes. Each is one generated loop or, failing that, torch ops."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from onemesh.protocol.expression import evaluate
from onemesh.protocol.tracing import Symbol, Tracer
from onemesh.worker import for_each
from onemesh.worker.kernel_cache import NoCompiler
from onemesh.worker.printer import Printer


class Fused:
    """Vector updates and dot products in one pass. `fused[tensor]` is a symbol for the tensor's entries."""

    def __init__(self) -> None:
        self._tracer = Tracer()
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
        if vector.is_cpu or not vector.is_complex():
            printer = Printer()
            names = printer.emit(program, lambda k, _: f"a{k}[{'i' if tensors[k].ndim else 0}]", str)
            lines = printer.lines + [f"a{k}[i] = {name};" for k, name in zip(targets, names)]
            factors = names[len(writes) :]
            lines += [_dot(k, *factors[2 * k : 2 * k + 2], vector.dtype) for k in range(len(dots))]
            arrays = {f"a{k}": tensor for k, tensor in enumerate(tensors)}
            with contextlib.suppress(NoCompiler):
                return for_each.bind(
                    "\n".join(lines), len(vector), arrays, _doubles(sums), _prelude(vector.dtype)
                )

        def by_torch_ops() -> None:
            values = evaluate(program, lambda k, _: tensors[k], [], vector.dtype)
            if sums is not None:
                pairs = zip(values[len(writes) :: 2], values[len(writes) + 1 :: 2])
                sums.copy_(torch.stack([torch.vdot(a, b) for a, b in pairs]))
            for k, value in zip(targets, values):
                tensors[k].copy_(value)

        return by_torch_ops

    def _number(self, tensor: Tensor) -> int:
        if not any(known is tensor for known in self._tensors):
            self._tensors.append(tensor)
        return next(k for k, known in enumerate(self._tensors) if known is tensor)


@dataclass
class Csr:
    """Compressed rows. With `rows` it holds only those rows of a taller matrix, and its product is added."""

    starts: Tensor
    columns: Tensor
    values: Tensor
    rows: Tensor | None = None

    def bind(self, x: Tensor, y: Tensor, w: Tensor | None, sums: Tensor | None) -> Callable[[], None]:
        """A call that puts the product with x in y, and its dot product with w in `sums[0]`."""
        count, values, rows = len(self.starts) - 1, self.values.to(x.dtype), self.rows
        if x.is_cpu:
            arrays = {"starts": self.starts, "columns": self.columns, "values": values, "x": x, "y": y}
            row = "i" if rows is None else "rows[i]"
            body = f"""value total = 0;
                for (long long k = starts[i], stop = starts[i + 1]; k < stop; k++)
                    total += values[k] * x[columns[k]];
                y[{row}] {"=" if rows is None else "+="} total;"""
            if rows is not None:
                arrays["rows"] = rows
            if w is not None:
                arrays |= {} if w is x else {"w": w}
                body += _dot(0, f"{'x' if w is x else 'w'}[{row}]", "total", x.dtype)
            with contextlib.suppress(NoCompiler):
                return for_each.bind(body, count, arrays, _doubles(sums), _prelude(x.dtype))
        with warnings.catch_warnings(action="ignore"):  # that torch's CSR is in beta
            size = (count, len(x))
            matrix = torch.sparse_csr_tensor(self.starts, self.columns, values, size, check_invariants=False)
        product = y if rows is None else y.new_empty(count)

        def by_torch_ops() -> None:  # On a GPU, this is cuSPARSE.
            torch.mv(matrix, x, out=product) if len(values) else product.zero_()
            if rows is not None:
                y.index_add_(0, rows, product)
            if w is not None and sums is not None:
                sums.copy_(torch.vdot(w if rows is None else w[rows], product))

        return by_torch_ops


def _prelude(dtype: torch.dtype) -> str:
    return f"typedef {for_each.C_TYPES[dtype]} value;"


def _dot(k: int, a: str, b: str, dtype: torch.dtype) -> str:
    if not dtype.is_complex:
        return f"sum{k} += (double){a} * {b};"
    a_re, a_im, b_re, b_im = (f"(double)__{part}__ {name}" for name in (a, b) for part in ("real", "imag"))
    return f"sum{2 * k} += {a_re} * {b_re} + {a_im} * {b_im}; sum{2 * k + 1} += {a_re} * {b_im} - {a_im} * {b_re};"


def _doubles(sums: Tensor | None) -> Tensor | None:
    return torch.view_as_real(sums).view(-1) if sums is not None and sums.is_complex() else sums
