"""Factorisations and solvers. A batch of matrices may be split; each matrix must be whole."""

import torch

from onemesh.ops.registry import dims_of, rule
from onemesh.sharding.calls import Call, Composite, Operand
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import aten

# A digit for each operand, and one for each result: how many of its last dimensions are not batch dimensions.
_CORES = {
    aten._linalg_det.default: ("2", "021"),
    aten._linalg_slogdet.default: ("2", "0021"),
    aten._linalg_eigh.default: ("2", "12"),
    aten._linalg_eigvals.default: ("2", "1"),
    aten._linalg_svd.default: ("2", "212"),
    aten._linalg_solve_ex.default: ("22", "2210"),
    aten.cholesky.default: ("2", "2"),
    aten.cholesky_inverse.default: ("2", "2"),
    aten.cholesky_solve.default: ("22", "2"),
    aten.linalg_cholesky_ex.default: ("2", "20"),
    aten.linalg_eig.default: ("2", "12"),
    aten.linalg_householder_product.default: ("21", "2"),
    aten.linalg_inv_ex.default: ("2", "20"),
    aten.linalg_ldl_factor_ex.default: ("2", "210"),
    aten.linalg_ldl_solve.default: ("212", "2"),
    aten.linalg_lu.default: ("2", "222"),
    aten.linalg_lu_factor_ex.default: ("2", "210"),
    aten.linalg_lu_solve.default: ("212", "2"),
    aten.linalg_matrix_exp.default: ("2", "2"),
    aten.linalg_pinv.atol_rtol_tensor: ("200", "2"),
    aten.linalg_qr.default: ("2", "22"),
    aten.linalg_solve_triangular.default: ("22", "2"),
    aten.lu_unpack.default: ("21", "222"),
    aten.ormqr.default: ("212", "2"),
    aten.triangular_solve.default: ("22", "22"),
}


@rule(list(_CORES))
def _batched(call: Call, *args: object, **kwargs: object) -> Factors | Composite:
    op, (given, made) = call.op.func, _CORES[call.op.func]
    if op is aten._linalg_solve_ex.default and call.operands[1].ndim != call.operands[0].ndim:
        return Composite(_solve)
    # Results that were not asked for are empty.
    batches = [
        y.shape[: y.ndim - int(core)] if y.shape != (0,) else None for y, core in zip(call.outputs, made)
    ]
    wanted = [batch for batch in batches if batch is not None]
    shared = {-1 - place for place, sizes in enumerate(zip(*map(reversed, wanted))) if len(set(sizes)) == 1}

    def labels(ndim: int, core: str) -> list[int | None]:
        return [dim if dim in shared else None for dim in range(int(core) - ndim, 0)] + [None] * int(core)

    outputs = [
        [None] if b is None else labels(y.ndim, core) for y, core, b in zip(call.outputs, made, batches)
    ]
    return Factors({x: labels(x.ndim, core) for x, core in zip(call.operands, given)}, outputs)


def _solve(a: torch.Tensor, b: torch.Tensor, **options: bool) -> tuple[torch.Tensor, ...]:
    """torch tells vectors from matrices by their shapes, which would mislead it on pieces."""
    vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    b, extra = b.unsqueeze(-1) if vectors else b, max(b.ndim - a.ndim, 0)
    x, *factors = aten._linalg_solve_ex(a[(None,) * extra], b[(None,) * (a.ndim - b.ndim)], **options)
    return x.squeeze(-1) if vectors else x, *(part[(0,) * extra] for part in factors)


@rule(aten.linalg_cross.default)
def _cross(call: Call, a: Operand, b: Operand, dim: int = -1) -> Factors:
    labels = range(call.result.ndim)
    return Factors({a: labels, b: labels}, [labels], dims_of(a.ndim, dim))


rule([aten._cdist_forward.default, aten._euclidean_dist.default], "...ik,...jk->...ij", whole="k")
rule(aten._cdist_backward.default, "...ij,...ik,...jk,...ij->...ik", whole="k")
