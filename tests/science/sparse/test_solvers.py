import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg

import onemesh as om

SOLVERS = ["cg", "bicgstab"]


def problem(method, dtype=np.float64):
    """Definite, and Hermitian if it is for CG. The diagonal is uneven, so that Jacobi matters."""
    rng = np.random.default_rng(0)
    links = sp.random_array((90, 90), density=0.04, dtype=dtype, rng=rng)
    links = links + links.conj().T if method == "cg" else links
    matrix = sp.diags_array(abs(links).sum(1) + rng.uniform(0.1, 9, 90)) - links
    return matrix.astype(dtype).tocsr(), rng.normal(size=90).astype(dtype)


def distributed(matrix, workers=3, device_type="cpu"):
    return om.sparse.distribute(matrix, om.init_device_mesh(device_type, (workers,)))


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("preconditioner", ["jacobi", None])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-10), (np.complex128, 1e-10), (np.float32, 1e-4)])
def test_it_takes_scipys_steps(method, preconditioner, dtype, rtol, device_type):
    (matrix, b), steps = problem(method, dtype), []
    inverse = sp.diags_array(1 / matrix.diagonal()) if preconditioner else None
    expected, _ = getattr(scipy.sparse.linalg, method)(matrix, b, rtol=rtol, M=inverse, callback=steps.append)
    result = getattr(om.sparse, method)(distributed(matrix, 3, device_type), b, rtol, preconditioner)
    assert result.converged and abs(result.iterations - len(steps)) <= 1
    np.testing.assert_allclose(result.x, expected, atol=10 * rtol)
    assert result.residual == pytest.approx(
        np.linalg.norm(b - matrix @ result.x.numpy()) / np.linalg.norm(b), rel=0.02
    )


@pytest.mark.parametrize("method", SOLVERS)
def test_edge_cases(method):
    solve, (matrix, b) = getattr(om.sparse, method), problem(method)
    A, exact = distributed(matrix), scipy.sparse.linalg.spsolve(matrix, b)
    assert solve(A, 0 * b, x0=b).x.abs().max() == 0
    assert solve(A, b, x0=exact).iterations == 0
    for scale in (1e-200, 1e200, 1j):
        np.testing.assert_allclose(solve(A, b * scale).x / scale, exact, atol=1e-7)
    np.testing.assert_allclose(solve(distributed(-matrix), b).x, -exact, atol=1e-7)
    tiny = solve(distributed(np.diag([2.0, 4.0])), [2, 8])
    assert (tiny.x.tolist(), tiny.iterations) == ([1, 2], 1)


@pytest.mark.parametrize(
    ("method", "matrix", "b", "options", "message"),
    [
        ("cg", *problem("cg"), {"maxiter": 3}, "ran out of iterations .* after 3"),
        ("bicgstab", *problem("bicgstab"), {"maxiter": 0}, "ran out of iterations"),
        ("cg", *problem("cg", np.float32), {"rtol": 1e-12}, "stalled at the precision of torch.float32"),
        ("cg", np.diag([1.0, -1.0]), [1, 1], {"preconditioner": None}, "not positive definite"),
        ("cg", np.diag([1.0, 0.0, 2.0]), [1, 1, 1], {}, "broke down"),
        ("bicgstab", np.array([[0.0, 1], [-1, 0]]), [1, 1], {}, "division by zero"),
        ("cg", np.diag([1.0, np.nan]), [1, 1], {}, "not finite"),
        ("cg", np.eye(2), [1, np.inf], {}, "b is not finite"),
    ],
)
def test_a_failure_says_so(method, matrix, b, options, message):
    with pytest.warns(om.sparse.ConvergenceWarning, match=message):
        result = getattr(om.sparse, method)(distributed(matrix, 2), b, **options)
    assert not result.converged and result.x.isfinite().all()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="square"):
        om.sparse.cg(distributed(np.eye(3, 4)), np.ones(3))
    with pytest.raises(ValueError, match="preconditioner is 'ilu'"):
        om.sparse.cg(distributed(np.eye(3)), np.ones(3), preconditioner="ilu")
    with pytest.raises(TypeError, match="distribute"):
        om.sparse.cg(sp.eye_array(3), np.ones(3))
