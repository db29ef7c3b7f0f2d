"""Conjugate gradients and BiCGStab, which run from start to end on the workers.

A method is a generator: before each update of x it yields the squared residual, and why it has broken down,
if it has. Coefficients stay on the device, and the residual is read only once the next product is under way,
so that a GPU never waits for the host.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.science.expressions.tracing import Symbol
from onemesh.science.sparse.worker.block import Block
from onemesh.science.sparse.worker.kernels import Fused

Steps = Iterator[tuple[float, str | None]]


class Outcome(NamedTuple):
    iterations: int
    residual: float
    failure: str | None


class System:
    """A x = b, with the current x and its residual r."""

    def __init__(self, comm: Communicator, block: Block, x: Tensor, jacobi: bool) -> None:
        self.comm, self.block, self.x, self.r = comm, block, x, torch.empty_like(x)
        self.inverse: Tensor | None = None
        if jacobi:
            diagonal = block.diagonal.to(x.dtype)
            self.inverse = torch.where(diagonal == 0, 1, diagonal).reciprocal()

    def preconditioned(self, fused: Fused, value: Symbol) -> Symbol:
        return value if self.inverse is None else fused[self.inverse] * value

    def vectors(self, count: int) -> list[Tensor]:
        return [torch.zeros_like(self.x) for _ in range(count)]

    def scalars(self, count: int) -> Tensor:
        return self.x.new_zeros(count, dtype=torch.promote_types(self.x.dtype, torch.float64))


def cg(system: System) -> Steps:
    comm, x, r, (p, q) = system.comm, system.x, system.r, system.vectors(2)
    sums, (alpha, beta, previous) = system.scalars(3), system.scalars(3)
    (pq, _, rz), curvature, residuals = sums, sums[:1], sums[1:]

    k = Fused()
    k.bind(dots=[(k[r], k[r]), (k[r], system.preconditioned(k, k[r]))], sums=residuals)()
    comm.all_reduce(residuals)
    k = Fused()
    set_direction = k.bind([(p, system.preconditioned(k, k[r]) + k[beta] * k[p])])
    multiply = system.block.bind(comm, p, q, p, curvature)
    k = Fused()
    rest = k[r] - k[alpha] * k[q]
    dots = [(rest, rest), (rest, system.preconditioned(k, rest))]
    step = k.bind([(x, k[x] + k[alpha] * k[p]), (r, rest)], dots, residuals)

    signs: set[int] = set()
    for iteration in itertools.count():
        read = _start_reading(sums)
        set_direction()
        multiply()
        comm.all_reduce(curvature)
        last_pq, squared, last_rz = read()
        if iteration:
            signs.add((last_pq.real > 0) - (last_pq.real < 0))
        # A negative definite matrix will do as well: what matters is that p · A p keeps its sign.
        sound = last_rz != 0 and signs in ({1}, {-1}, set())
        yield squared.real, None if sound else "the matrix is not positive definite"
        _divide(rz, pq, alpha)
        previous.copy_(rz)
        step()
        comm.all_reduce(residuals)
        _divide(rz, previous, beta)


def bicgstab(system: System) -> Steps:
    comm, x, r, shadow = system.comm, system.x, system.r, system.r.clone()
    p, v, t, y, z = system.vectors(5)
    sums, (alpha, beta, omega, previous) = system.scalars(5), system.scalars(4)
    (sv, tr, tt, _, rho), first, second, residuals = sums, sums[:1], sums[1:3], sums[3:]

    k = Fused()
    k.bind(dots=[(k[r], k[r])] * 2, sums=residuals)()
    comm.all_reduce(residuals)
    k = Fused()
    direction = k[r] + k[beta] * (k[p] - k[omega] * k[v])
    set_direction = k.bind([(y, system.preconditioned(k, direction)), (p, direction)])
    multiply_y, multiply_z = system.block.bind(comm, y, v, shadow, first), system.block.bind(comm, z, t)
    k = Fused()
    half = k[r] - k[alpha] * k[v]
    half_step = k.bind([(z, system.preconditioned(k, half)), (r, half)])
    k = Fused()
    project = k.bind(dots=[(k[t], k[r]), (k[t], k[t])], sums=second)
    k = Fused()
    rest = k[r] - k[omega] * k[t]
    writes = [(x, k[x] + k[alpha] * k[y] + k[omega] * k[z]), (r, rest)]
    step = k.bind(writes, [(rest, rest), (k[shadow], rest)], residuals)

    sums[:3] = 1
    while True:
        read = _start_reading(sums)
        set_direction()
        multiply_y()
        comm.all_reduce(first)
        values = read()
        yield values[3].real, None if all(values) else "it met a division by zero"
        _divide(rho, sv, alpha)
        half_step()
        multiply_z()
        project()
        comm.all_reduce(second)
        _divide(tr, tt, omega)
        previous.copy_(rho)
        step()
        comm.all_reduce(residuals)
        _divide(rho * alpha, previous * omega, beta)


METHODS: dict[str, Callable[[System], Steps]] = {"cg": cg, "bicgstab": bicgstab}


def solve(
    comm: Communicator,
    method: str,
    block: Block,
    b: Tensor,
    x0: Tensor | None,
    jacobi: bool,
    rtol: float,
    limit: int,
) -> tuple[Tensor, Outcome]:
    """Convergence is judged by b - A x itself, computed afresh."""
    x = b.new_zeros(len(b))
    largest = torch.cat([b, x.new_zeros(1)]).abs().nan_to_num(math.inf, math.inf).amax()
    comm.all_reduce(largest, "max")
    if largest == 0:
        return x, Outcome(0, 0.0, None)
    if largest == math.inf:
        return x, Outcome(0, math.nan, "could not start: b is not finite")
    # Scaling by a power of two changes no rounding, and keeps squares from overflowing or vanishing.
    bound = -math.frexp(torch.finfo(b.dtype).tiny)[1]
    scale = 2.0 ** min(max(math.frexp(largest.item())[1], -bound), bound)
    if x0 is not None:
        x.copy_(x0).div_(scale)
    system = System(comm, block, x, jacobi)
    outcome = _iterate(system, METHODS[method], b / scale, rtol, limit)
    return x.mul_(scale), outcome


def part(comm: Communicator, solved: tuple[Tensor, Outcome], index: int) -> Tensor | Outcome:
    return solved[index]


def _iterate(
    system: System, method: Callable[[System], Steps], b: Tensor, rtol: float, limit: int
) -> Outcome:
    def norm(vector: Tensor) -> float:
        squared = torch.linalg.vector_norm(vector, dtype=system.scalars(0).dtype).square()
        system.comm.all_reduce(squared)
        return math.sqrt(squared.item())

    multiply, b_norm = system.block.bind(system.comm, system.x, system.r), norm(b)
    iterations, before, breakdown = 0, math.inf, None
    # Going on below this only drives the recurrence away from the truth, and into underflow.
    target = max(rtol, torch.finfo(b.dtype).eps / 4)
    while True:
        multiply()
        residual = norm(torch.sub(b, system.r, out=system.r)) / b_norm
        if residual <= rtol:
            return Outcome(iterations, residual, None)
        if not math.isfinite(residual):
            return Outcome(iterations, residual, "broke down: a value is not finite")
        if iterations >= limit:
            return Outcome(iterations, residual, "ran out of iterations")
        # A fresh start cures a drifted recurrence and some breakdowns, and is worth it while it helps.
        if residual > before / 2:
            failure = f"broke down: {breakdown}" if breakdown else f"stalled at the precision of {b.dtype}"
            return Outcome(iterations, residual, failure)
        before = residual
        for squared, breakdown in method(system):
            estimate = math.sqrt(squared) / b_norm
            if not estimate < 1e12 * max(before, 1):
                breakdown = "the residual grows without bound"
            if estimate <= target:
                breakdown = None
            if estimate <= target or breakdown or iterations >= limit:
                break
            iterations += 1


def _start_reading(sums: Tensor) -> Callable[[], list[complex]]:
    copy, ready = devices.get(sums.device).download(sums)

    def read() -> list[complex]:
        ready.synchronize()
        return copy.tolist()

    return read


def _divide(a: Tensor, b: Tensor, out: Tensor) -> None:
    """A breakdown is seen one step late, so it must leave x as it is."""
    torch.div(a, b, out=out).nan_to_num_(0, 0, 0)
