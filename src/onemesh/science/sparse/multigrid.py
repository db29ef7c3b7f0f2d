"""Has PyAMG build an algebraic multigrid hierarchy, and shares its levels out. `worker/multigrid.py` runs the cycle."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from onemesh.errors import require
from onemesh.layout.mesh import DeviceMesh
from onemesh.runtime.protocol.commands import PerRank
from onemesh.science.partition.graphs import CsrArray, row_of_each_entry
from onemesh.science.sparse.sharing import shared_out
from onemesh.science.sparse.worker import multigrid
from onemesh.tensors.spmd import Resident, keep

_COARSEST, _MOST_DENSE = 64, 2000  # rows: to aim for, and to invert
_ROWS_PER_WORKER = 4000  # Below this, a level's messages take longer than its work.
# Two Jacobi sweeps damp the eigenvalues from this share of the largest up.
_SMOOTHED_FROM = 0.25


def build(
    matrix: CsrArray,
    blocks: Resident,
    mesh: DeviceMesh,
    owners: np.ndarray,
    near_null_space: np.ndarray | None,
) -> Resident:
    if not np.isfinite(matrix.data).all():
        raise ValueError('preconditioner="amg" needs a matrix whose entries are all finite.')
    if not (diagonal := matrix.diagonal()).all():
        raise ValueError(
            f'preconditioner="amg" needs a full diagonal, but row {np.argmin(diagonal != 0)} has 0 there.'
        )
    is_hermitian, dtype = _is_hermitian(matrix), matrix.dtype
    found = _levels(matrix, is_hermitian, near_null_space)
    levels: list[tuple[object, ...]] = []
    for level, coarser in zip(found, [*found[1:], None]):
        own = _csr(level.A, dtype)
        blocks = blocks if level is found[0] else shared_out(own, mesh, owners, owners)
        if coarser is None:
            levels.append((blocks, _weights(own, is_hermitian), None, None))
            break
        up, down = _csr(level.P, dtype), _csr(level.R, dtype)
        below = _coarse_owners(up, owners, mesh.size if coarser is not found[-1] else 1, mesh.size)
        transfers = shared_out(down, mesh, below, owners), shared_out(up, mesh, owners, below)
        levels.append((blocks, _weights(own, is_hermitian), *transfers))
        owners = below
    # A matrix that does not coarsen is only smoothed.
    inverses: list[np.ndarray | None] = [None] * mesh.size
    if 0 < own.shape[0] <= _MOST_DENSE and not owners.any():
        inverses[0] = _inverse(own.toarray(), dtype)
    return keep(multigrid.Hierarchy, mesh, levels, PerRank(inverses), inverses[0] is not None)


def _levels(matrix: CsrArray, is_hermitian: bool, near_null_space: np.ndarray | None) -> list[Any]:
    """Classical coarsening where neighbours pull together, as in diffusion; else smoothed aggregation."""
    pyamg, options = require("pyamg", "sparse"), {"max_coarse": _COARSEST, "max_levels": 30}
    options |= dict.fromkeys(("presmoother", "postsmoother"))  # type: ignore[arg-type]
    matrix = _csr(matrix, np.result_type(matrix.dtype, np.float64))
    with _seeded(), warnings.catch_warnings(action="ignore"):
        if near_null_space is None and matrix.dtype.kind == "f" and _pulls_together(matrix):
            return pyamg.ruge_stuben_solver(matrix, **options).levels
        unknowns = _unknowns_per_node(near_null_space)
        blocked = matrix.tobsr((unknowns, unknowns)) if unknowns > 1 else matrix
        symmetry = "hermitian" if is_hermitian else "nonsymmetric"
        candidates = None if near_null_space is None else near_null_space.astype(matrix.dtype)
        return pyamg.smoothed_aggregation_solver(blocked, candidates, symmetry=symmetry, **options).levels


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """PyAMG draws from NumPy's global generator, which is the user's."""
    state = np.random.get_state()
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(state)


def _csr(matrix: Any, dtype: np.dtype) -> CsrArray:
    matrix = sparse.csr_array(matrix).astype(dtype, copy=False)
    matrix.sort_indices()
    if matrix.nnz < 2**31:  # PyAMG takes no wider ones.
        matrix.indptr, matrix.indices = (
            x.astype(np.int32, copy=False) for x in (matrix.indptr, matrix.indices)
        )
    return matrix


def _is_hermitian(matrix: CsrArray) -> bool:
    x = np.random.default_rng(0).random(matrix.shape[0])
    one, other = matrix @ x, (x @ matrix).conj()
    return bool(np.linalg.norm(one - other) <= 1000 * np.finfo(matrix.dtype).eps * np.linalg.norm(one))


def _pulls_together(matrix: CsrArray) -> bool:
    """Whether entries off the diagonal mostly have the other sign than it has."""
    diagonal = matrix.diagonal()
    sign = np.sign(diagonal.sum())
    alike = np.maximum(sign * matrix.data, 0).sum()
    return bool(alike - abs(diagonal).sum() <= 0.25 * (abs(matrix.data).sum() - alike))


def _unknowns_per_node(near_null_space: np.ndarray | None) -> int:
    """From the translations among the modes, each of which moves one unknown of every node."""
    if near_null_space is None:
        return 1
    steps = (np.diff(np.flatnonzero(mode)) for mode in near_null_space.T)
    periods = [int(step[0]) for step in steps if len(step) and (step == step[0]).all()]
    return max((p for p in periods if periods.count(p) >= p and len(near_null_space) % p == 0), default=1)


def _weights(matrix: CsrArray, is_hermitian: bool) -> tuple[float, float]:
    """Of two Jacobi sweeps: Chebyshev's if the eigenvalues are real."""
    diagonal = abs(matrix.diagonal())
    scales = 1 / np.where(diagonal == 0, 1, diagonal)
    largest = float((abs(matrix) @ np.ones(matrix.shape[0]) * scales).max(initial=1))  # by Gershgorin
    if not is_hermitian:
        return 1.4 / largest, 1.4 / largest
    if largest > 2.05:  # Powers come up to the largest eigenvalue from below.
        x, roots = np.random.default_rng(0).normal(size=matrix.shape[0]), np.sqrt(scales)
        for _ in range(12):
            x = roots * (matrix @ (roots * x / np.linalg.norm(x)))
        largest = min(largest, 1.15 * float(np.linalg.norm(x)))
    middle, half = largest * (1 + _SMOOTHED_FROM) / 2, largest * (1 - _SMOOTHED_FROM) / 2
    return 1 / (middle + half / math.sqrt(2)), 1 / (middle - half / math.sqrt(2))


def _coarse_owners(up: CsrArray, owners: np.ndarray, most: int, size: int) -> np.ndarray:
    """A coarse row lies with a fine row that it feeds. In a small level, neighbouring ranks leave theirs to one."""
    below = np.zeros(up.shape[1], owners.dtype)
    below[up.indices] = owners[row_of_each_entry(up)]
    group = -(-size // min(max(len(below) // _ROWS_PER_WORKER, 1), most))
    return below // group * group


def _inverse(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """It may be singular, as with no fixed boundary. Its rows may differ much in scale."""
    diagonal = abs(matrix.diagonal())
    scales = 1 / np.sqrt(np.where(diagonal == 0, 1, diagonal))
    both = scales[:, None] * scales
    return (np.linalg.pinv(matrix * both, np.finfo(dtype).eps ** 0.7) * both).astype(dtype)
