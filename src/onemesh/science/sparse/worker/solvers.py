"""Conjugate gradients, BiCGStab and GMRES, on a `System`.

A method is a generator: before each update of x it yields the squared residual, and why it has broken down,
if it has. With Jacobi's preconditioner, the first two read the residual only once the next product is under way,
so that a GPU never waits for the host.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onemesh.comm.communicator import Communicator
from onemesh.science.expressions.tracing import Symbol
from onemesh.science.sparse.worker.block import Block
from onemesh.science.sparse.worker.kernels import Fused
from onemesh.science.sparse.worker.system import Rows, System

Steps = Generator[tuple[float, str | None], None, None]

_MOST_TRIES = 8
_INDEFINITE = "the matrix is not positive definite"
_STAGNATION = (
    "a whole cycle has not lessened the residual, which a larger `restart` or more precision may cure"
)


class Outcome(NamedTuple):
    iterations: int
    residual: float
    failure: str | None


class Settings(NamedTuple):
    method: str
    rtol: float
    limit: int
    restart: int


def cg(system: System) -> Steps:
    x, r, (p, q) = system.x, system.r, system.vectors(2)
    sums, (alpha, beta, previous) = system.scalars(3), system.scalars(3)
    (pq, _, rz), curvature, residuals = sums, sums[:1], sums[1:]

    k = system.fused()
    k.bind(dots=[(k[r], k[r]), (k[r], system.preconditioned(k, k[r]))], sums=residuals)()
    system.reduce(residuals)
    k = system.fused()
    set_direction = k.bind([(p, system.preconditioned(k, k[r]) + k[beta] * k[p])])
    multiply = system.multiplier(p, q, p, curvature)
    k = system.fused()
    rest = k[r] - k[alpha] * k[q]
    dots = [(rest, rest), (rest, system.preconditioned(k, rest))]
    step = k.bind([(x, k[x] + k[alpha] * k[p]), (r, rest)], dots, residuals)

    signs: set[int] = set()
    for iteration in itertools.count():
        read = system.start_reading(sums)
        set_direction()
        multiply()
        system.reduce(curvature)
        last_pq, squared, last_rz = read()
        if iteration:
            signs.add((last_pq.real > 0) - (last_pq.real < 0))
        # A negative definite matrix will do as well: what matters is that p · A p keeps its sign.
        sound = last_rz != 0 and signs in ({1}, {-1}, set())
        yield squared.real, None if sound else _INDEFINITE
        _divide(rz, pq, alpha)
        previous.copy_(rz)
        step()
        system.reduce(residuals)
        _divide(rz, previous, beta)


def bicgstab(system: System) -> Steps:
    x, r, shadow = system.x, system.r, system.r.clone()
    p, v, t, y, z = system.vectors(5)
    sums, (alpha, beta, omega, previous) = system.scalars(5), system.scalars(4)
    (sv, tr, tt, _, rho), first, second, residuals = sums, sums[:1], sums[1:3], sums[3:]

    k = system.fused()
    k.bind(dots=[(k[r], k[r])] * 2, sums=residuals)()
    system.reduce(residuals)
    k = system.fused()
    direction = k[r] + k[beta] * (k[p] - k[omega] * k[v])
    set_direction = _preconditioning(system, k, direction, p, y)
    multiply_y, multiply_z = system.multiplier(y, v, shadow, first), system.multiplier(z, t)
    k = system.fused()
    half = k[r] - k[alpha] * k[v]
    half_step = _preconditioning(system, k, half, r, z)
    k = system.fused()
    project = k.bind(dots=[(k[t], k[r]), (k[t], k[t])], sums=second)
    k = system.fused()
    rest = k[r] - k[omega] * k[t]
    writes = [(x, k[x] + k[alpha] * k[y] + k[omega] * k[z]), (r, rest)]
    step = k.bind(writes, [(rest, rest), (k[shadow], rest)], residuals)

    sums[:3] = 1
    while True:
        read = system.start_reading(sums)
        set_direction()
        multiply_y()
        system.reduce(first)
        values = read()
        yield values[3].real, None if all(values) else "it met a division by zero"
        _divide(rho, sv, alpha)
        half_step()
        multiply_z()
        project()
        system.reduce(second)
        _divide(tr, tt, omega)
        previous.copy_(rho)
        step()
        system.reduce(residuals)
        _divide(rho * alpha, previous * omega, beta)


def _preconditioning(
    system: System, k: Fused, value: Symbol, plain: Tensor, result: Tensor
) -> Callable[[], object]:
    """What stores a value in `plain`, and the same preconditioned in `result`."""
    if (precondition := system.precondition) is None:
        return k.bind([(result, system.preconditioned(k, value)), (plain, value)])
    store = k.bind([(plain, value)])
    return lambda: store() or precondition(plain, result)


def flexible_cg(system: System) -> Steps:
    """For a preconditioner that is costly, and perhaps not quite symmetric, or not the same each time."""
    assert system.precondition is not None
    x, r, (p, q, z) = system.x, system.r, system.vectors(3)
    sums, (alpha, beta) = system.scalars(4), system.scalars(2)
    k = system.fused()
    project = k.bind(dots=[(k[z], k[r]), (k[z], k[q])], sums=sums[:2])
    k = system.fused()
    set_direction, multiply = k.bind([(p, k[z] + k[beta] * k[p])]), system.multiplier(p, q, p, sums[2:3])
    k = system.fused()
    rest = k[r] - k[alpha] * k[q]
    step = k.bind([(x, k[x] + k[alpha] * k[p]), (r, rest)], [(rest, rest)], sums[3:])

    squared, signs = system.norm(r) ** 2, set[int]()
    while True:
        yield squared, None if signs in ({1}, {-1}, set()) else _INDEFINITE
        system.precondition(r, z)
        project()
        system.reduce(sums[:2])
        _divide(-sums[1].conj(), sums[2], beta)
        set_direction()
        multiply()
        system.reduce(sums[2:3])
        _divide(sums[0], sums[2], alpha)
        step()
        system.reduce(sums[3:])
        curvature, squared = sums[2:].real.tolist()
        signs.add((curvature > 0) - (curvature < 0))


def gmres(system: System, restart: int) -> Steps:
    """Preconditioned from the right, so that it lessens the true residual. x changes at a restart, and at the end."""
    x, r, (v, w) = system.x, system.r, system.vectors(2)
    basis = system.basis(restart)
    directions = basis if system.precondition is None else system.basis(restart)
    multiply, multiply_x = system.multiplier(v, w), system.multiplier(x, r)
    size, before = system.norm(r), math.inf
    while True:
        columns: list[list[complex]] = []  # of the triangle that Givens rotations leave
        rotations: list[tuple[complex, float]] = []
        rests: list[complex] = [size]
        breakdown = None if size < before * (1 - 1e-9) else _STAGNATION
        before = size
        w.copy_(r)
        try:
            while True:
                yield abs(rests[-1]) ** 2, breakdown
                count = len(columns) + 1
                torch.div(w, size, out=basis[count - 1])
                if system.precondition is not None:
                    system.precondition(basis[count - 1], directions[count - 1])
                if system.inverse is None:
                    v.copy_(directions[count - 1])
                else:
                    torch.mul(directions[count - 1], system.inverse, out=v)
                multiply()
                column, size = _orthogonalised(system, basis, count, w)
                for at, (cosine, sine) in enumerate(rotations):
                    a, b = column[at : at + 2]
                    column[at : at + 2] = cosine.conjugate() * a + sine * b, cosine * b - sine * a
                if not 0 < (length := math.hypot(abs(column[-1]), size)) < math.inf:
                    yield abs(rests[-1]) ** 2, "the matrix is singular, or a value is not finite"
                    return
                rotations.append((cosine := column[-1] / length, sine := size / length))
                columns.append([*column[:-1], length])
                rests[-1:] = cosine.conjugate() * rests[-1], -sine * rests[-1]
                if count == restart or not size:
                    break
        finally:
            _add_least_squares(system, directions, columns, rests, v)
        multiply_x()
        size = system.norm(torch.sub(system.b, r, out=r))


def _orthogonalised(system: System, basis: Any, count: int, w: Tensor) -> tuple[list[complex], float]:
    """What `w` has lost along each vector, and its length now. One pass loses digits where little is left."""
    total = system.dots(basis, count, w)
    system.combine(basis, -total, w)
    if (size := system.norm(w)) < 0.1 * torch.linalg.vector_norm(total).item():
        system.combine(basis, -(more := system.dots(basis, count, w)), w)
        total, size = total + more, system.norm(w)
    return total.tolist(), size


def _add_least_squares(
    system: System, directions: Any, columns: list[list[complex]], rests: list[complex], v: Tensor
) -> None:
    weights = rests[: len(columns)]
    for at, column in reversed(list(enumerate(columns))):
        weights[at] /= column[at]
        weights[:at] = [rest - entry * weights[at] for rest, entry in zip(weights[:at], column)]
    if weights:
        system.combine(
            directions, torch.tensor(weights, dtype=system.scalars(0).dtype, device="cpu"), v.zero_()
        )
        system.x.add_(v if system.inverse is None else v.mul_(system.inverse))


def _steps(system: System, settings: Settings) -> Steps:
    if settings.method == "gmres":
        return gmres(system, settings.restart)
    if settings.method == "bicgstab":
        return bicgstab(system)
    return cg(system) if system.precondition is None else flexible_cg(system)


def solve_rows(
    comm: Communicator, block: Block, b: Tensor, x0: Tensor | None, preconditioner: Any, settings: Settings
) -> tuple[Tensor, Outcome]:
    return solve(Rows(comm, block, b, preconditioner), x0, settings)


def solve(system: System, x0: Tensor | None, settings: Settings) -> tuple[Tensor, Outcome]:
    """Convergence is judged by b - A x itself, computed afresh."""
    b, x = system.b, system.x
    largest = b.abs().nan_to_num(math.inf, math.inf).amax() if b.numel() else b.abs().sum()
    system.reduce(largest, "max")
    if (most := largest.item()) == 0:
        return x, Outcome(0, 0.0, None)
    if most == math.inf:
        return x, Outcome(0, math.nan, "could not start: b is not finite")
    # Scaling by a power of two changes no rounding, and keeps squares from overflowing or vanishing.
    bound = -math.frexp(torch.finfo(b.dtype).tiny)[1]
    scale = 2.0 ** min(max(math.frexp(most)[1], -bound), bound)
    if x0 is not None:
        x.copy_(x0).div_(scale)
    system.b = b / scale
    outcome = _iterate(system, settings)
    return x.mul_(scale), outcome


def part(comm: Communicator, solved: tuple[Tensor, Outcome], index: int) -> Tensor | Outcome:
    return solved[index]


def _iterate(system: System, settings: Settings) -> Outcome:
    b, x, (method, rtol, limit, _) = system.b, system.x, settings
    multiply, b_norm = system.multiplier(x, system.r), system.norm(b)
    iterations, best, breakdown = 0, math.inf, None
    # BiCGStab's residual may grow for a long time, and a fresh start from there often succeeds.
    tries, kept = _MOST_TRIES if method == "bicgstab" else 0, None
    # Going on below this only drives the recurrence away from the truth, and into underflow.
    target = max(rtol, torch.finfo(b.dtype).eps / 4)
    while True:
        multiply()
        residual = system.norm(torch.sub(b, system.r, out=system.r)) / b_norm
        failure = None
        if residual <= rtol:
            return Outcome(iterations, residual, None)
        if not math.isfinite(residual):
            failure = "broke down: a value is not finite"
        elif iterations >= limit:
            failure = "ran out of iterations"
        # A fresh start cures a drifted recurrence and some breakdowns, and is worth it while it helps.
        elif breakdown == _STAGNATION or (residual > best / 2 and (tries := tries - 1) < 0):
            failure = f"broke down: {breakdown}" if breakdown else f"stalled at the precision of {b.dtype}"
        if failure:
            if kept is not None and iterations < limit and not residual <= best:
                x.copy_(kept)
                residual = best
            return Outcome(iterations, residual, failure)
        if residual < best:
            best, kept = residual, x.clone() if method == "bicgstab" else None
        with contextlib.closing(_steps(system, settings)) as steps:
            for squared, breakdown in steps:
                estimate = math.sqrt(squared) / b_norm
                if not estimate < 1e12 * max(residual, 1):
                    breakdown = "the residual grows without bound"
                if estimate <= target:
                    breakdown = None
                if estimate <= target or breakdown or iterations >= limit:
                    break
                iterations += 1


def _divide(a: Tensor, b: Tensor, out: Tensor) -> None:
    """A breakdown is seen one step late, so it must leave x as it is."""
    torch.div(a, b, out=out).nan_to_num_(0, 0, 0)
