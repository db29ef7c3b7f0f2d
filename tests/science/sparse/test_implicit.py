"""Multigrid, GMRES, functions in the place of matrices, updates and gradients."""

import warnings

import numpy as np
import pyamg
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch

import onemesh as om
from onemesh.science.sparse import multigrid
from tests.compare import assert_same

SOLVERS = [om.sparse.cg, om.sparse.bicgstab, om.sparse.gmres]


def convection(side, peclet):
    line = scipy.sparse.diags_array(
        [-1 - peclet / 2, 2.0, -1 + peclet / 2], offsets=[-1, 0, 1], shape=(side, side)
    )
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))


def check(solution, matrix, b, most):
    assert solution.converged and solution.iterations <= most, solution.message
    assert np.linalg.norm(matrix @ solution.x.numpy() - b) <= 1.01e-8 * np.linalg.norm(b)


@pytest.mark.parametrize("solve", SOLVERS)
def test_multigrid_takes_few_iterations_and_is_kept(mesh, solve, monkeypatch):
    monkeypatch.setattr(multigrid, "_ROWS_PER_WORKER", 500)
    matrix = convection(70, 0 if solve is om.sparse.cg else 1)
    A, b, state = om.sparse.distribute(matrix, mesh), np.ones(4900), np.random.get_state()[2]
    check(solve(A, b, preconditioner="amg"), matrix, b, 16)
    assert np.random.get_state()[2] == state
    with monkeypatch.context() as patch:
        patch.setattr(multigrid, "build", None)
        check(solve(A, 1j * b, preconditioner="amg"), matrix, 1j * b, 16)
    A.update(matrix := -matrix)
    check(solve(A, b, preconditioner="amg"), matrix, b, 16)


def test_multigrid_on_other_kinds_of_matrix(mesh):
    stiffness, modes = pyamg.gallery.linear_elasticity((40, 40))
    free = scipy.sparse.csgraph.laplacian((convection(30, 0) < 0).astype(float))
    hermitian = pyamg.gallery.gauge_laplacian(24, beta=0.1)
    cases = [
        (stiffness, modes, 25),
        (free, None, 16),
        (hermitian, None, 30),
        (scipy.sparse.eye(3000), None, 2),
    ]
    for matrix, near_null_space, most in [*cases, (convection(2, 0), None, 4)]:
        b = matrix @ np.random.default_rng(0).normal(size=matrix.shape[0])
        A = om.sparse.distribute(matrix, mesh, near_null_space=near_null_space)
        check(om.sparse.cg(A, b, preconditioner="amg"), matrix, b, most)
    with pytest.raises(ValueError, match="row 1 has 0"):
        om.sparse.cg(om.sparse.distribute(np.diag([1, 0]), mesh), [1, 1], preconditioner="amg")


@pytest.mark.parametrize("peclet", [1, 2, 10, 400])
def test_gmres_takes_as_many_steps_as_scipys(make_mesh, peclet):
    matrix, b, steps = convection(30, peclet), np.ones(900), []
    options = {"rtol": 1e-8, "restart": 30, "callback": steps.append, "callback_type": "pr_norm"}
    assert scipy.sparse.linalg.gmres(matrix, b, **options)[1] == 0
    check(om.sparse.gmres(om.sparse.distribute(matrix, make_mesh((2,))), b), matrix, b, 1.2 * len(steps) + 2)


@pytest.mark.sweep
@pytest.mark.parametrize("peclet", [1, 2, 4, 10, 40, 100, 400])
def test_gmres_solves_convection_on_a_large_grid(make_mesh, peclet):
    matrix, b = convection(100, peclet), np.ones(10_000)
    check(om.sparse.gmres(om.sparse.distribute(matrix, make_mesh((2,))), b), matrix, b, 100_000)


def test_gmres_ends_exactly_or_says_why_not(mesh):
    turn = om.sparse.distribute(1j * np.roll(np.eye(6), 1, 0), mesh)
    assert om.sparse.gmres(turn, np.eye(6)[0]).iterations == 6
    with pytest.warns(om.sparse.ConvergenceWarning, match="larger `restart`"):
        om.sparse.gmres(turn, np.eye(6)[0], restart=3)
    with pytest.warns(om.sparse.ConvergenceWarning, match="singular"):
        om.sparse.gmres(om.sparse.distribute(np.zeros((2, 2)), mesh), [1, 1])
    with pytest.warns(om.sparse.ConvergenceWarning, match="ran out"):
        early = om.sparse.gmres(om.sparse.distribute(convection(9, 1), mesh), np.ones(81), maxiter=7)
    assert early.iterations == 7 and early.residual < 0.7


def test_bicgstab_starts_afresh_after_a_breakdown(make_mesh):
    matrix, b = convection(100, 1), np.ones(10_000)
    check(om.sparse.bicgstab(om.sparse.distribute(matrix, make_mesh((2,))), b), matrix, b, 3000)


@pytest.mark.parametrize("solve", SOLVERS)
def test_functions_stand_for_matrices_and_carry_gradients(mesh, solve):
    drift = 0 if solve is om.sparse.cg else 0.3

    @om.stencil
    def operator(u, mass):
        return (4 + mass) * u[0, 0] - (1 + drift) * u[-1, 0] - (1 - drift) * u[1, 0] - u[0, 1] - u[0, -1]

    b, mass = (
        torch.randn(5, 4, dtype=torch.float64, requires_grad=True),
        torch.tensor(0.5).double().requires_grad_(),
    )
    dense = torch.stack([operator(unit.view(5, 4), mass).flatten() for unit in torch.eye(20).double()], 1)
    expected = torch.linalg.solve(dense, b.flatten()).view(5, 4)
    expected = expected, torch.autograd.grad(expected.square().sum(), (b, mass))
    for given in (om.distribute_tensor(b, mesh, [om.Shard(0)]), b):
        x = solve(lambda u: operator(u, mass), given, 1e-11, lambda r: r / 2 - operator(r, 0) / 16).x
        assert type(x) is type(given)
        assert_same((x, torch.autograd.grad(x.square().sum(), (given, mass))), expected)
    A = om.sparse.distribute(dense.detach(), mesh)
    for solution in (
        solve(A, b.flatten(), 1e-11, lambda r: r / 4),
        solve(lambda x: A @ x, A.vector(b.flatten()), 1e-11),
    ):
        assert_same(solution.x.to_torch(), expected[0].flatten())
    with pytest.raises(ValueError, match="argument's shape"):
        solve(lambda u: u[1:], b)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients_reach_the_values_as_they_were_before_an_update(mesh, dtype):
    pattern = convection(3, 1).tocoo()
    places, base = torch.tensor(np.array(pattern.coords)).long(), torch.tensor(pattern.data)
    values, b = (
        (base + 0.1 * torch.randn(len(base), dtype=dtype)).requires_grad_(),
        torch.randn(9, dtype=dtype),
    )
    b.requires_grad_()

    def dense(values):
        return values.new_zeros(9, 9).index_put(tuple(places), values)

    x = torch.linalg.solve(dense(values * values), dense(values) @ torch.linalg.solve(dense(values), b).sin())
    with warnings.catch_warnings(action="ignore"):
        A = om.sparse.distribute(torch.sparse_coo_tensor(places, values, (9, 9)), mesh, [2, 0, 1] * 3)
    product = A @ om.sparse.gmres(A, b, 1e-12).x.sin()
    A.update(values * values)
    found = om.sparse.bicgstab(A, product, 1e-12).x
    A.update(dense(base))
    assert_same(*(torch.autograd.grad(y.abs().sum(), (values, b)) for y in (found, x)))


def test_a_dense_matrix_gets_a_gradient_at_its_zeros_too(mesh):
    matrix, x = torch.eye(3, 4, requires_grad=True), torch.randn(4, 2, requires_grad=True)
    found, expected = (om.sparse.distribute(matrix, mesh) @ x).square().sum(), (matrix @ x).square().sum()
    assert_same(torch.autograd.grad(found, (matrix, x)), torch.autograd.grad(expected, (matrix, x)))


@pytest.mark.parametrize("banded", [True, False])
def test_updates_and_migrations_of_each_format(make_mesh, banded):
    rng = np.random.default_rng(0)
    matrix = (
        convection(53, 1)
        if banded
        else scipy.sparse.random_array((2605, 2500), density=0.002, format="csr", rng=rng)
    )
    A, x = om.sparse.distribute(matrix, make_mesh((2,)), "block"), rng.normal(size=matrix.shape[1])
    for labels in (np.arange(matrix.shape[0]) // 64 % 2, np.ones(matrix.shape[0], int)):
        matrix.data = rng.normal(size=matrix.nnz)
        A.update(matrix)
        A.migrate(labels)
        np.testing.assert_allclose((A @ x).numpy(), matrix @ x, atol=1e-12)
        A.update(fewer := matrix.multiply(matrix > 0).tocsc())
        np.testing.assert_allclose((A @ x).numpy(), fewer @ x, atol=1e-12)
        assert (A._stored.fetched() != fewer).nnz == 0
    with pytest.raises(ValueError, match="no entry at"):
        A.update(matrix + scipy.sparse.eye(*matrix.shape, k=1000))
