import csv
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch

import onemesh as om

DATA = Path(__file__).parents[4] / "shared" / "data" / "sparse"


def mesh_of(*shape):
    return om.init_device_mesh("cpu", shape)


def random_matrix(shape, dtype=np.float64):
    return sp.random_array(shape, density=0.1, dtype=dtype, rng=0, format="csr")


@pytest.mark.parametrize("partition", ["metis", "block"])
@pytest.mark.parametrize("workers", [(1,), (3,), (2, 2)])
def test_the_product_is_scipys(workers, partition):
    cases = [
        ((50, 50), np.float64),
        ((50, 50), np.complex64),
        ((20, 45), np.float32),
        ((45, 9), np.complex128),
    ]
    for shape, dtype in [*cases, ((2, 2), np.float64), ((3, 0), np.float64), ((0, 0), np.float64)]:
        matrix, x = random_matrix(shape, dtype), np.cos(np.arange(shape[1])).astype(dtype)
        A = om.sparse.distribute(matrix, mesh_of(*workers), partition)
        torch.testing.assert_close((A @ A.vector(x)).to_torch(), torch.from_numpy(matrix @ x))


@pytest.mark.parametrize("shape", [(203, 203), (90, 131), (131, 90)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_banded_matrices_with_holes_and_strays(shape, dtype):
    rng = np.random.default_rng(0)
    band = np.isin(np.subtract(*np.indices(shape)), [-9, -1, 0, 1, 2, 30])
    dense = (rng.normal(size=shape) * (band ^ (rng.random(shape) < 0.003))).astype(dtype)
    x = rng.normal(size=shape[1])
    for workers in (1, 2):
        A = om.sparse.distribute(dense, mesh_of(workers), "block")
        np.testing.assert_allclose(A @ x, dense @ x, atol=1e-12)
    A.migrate(om.partition.rcb(rng.random(shape[0]), 2))
    np.testing.assert_allclose(A @ x, dense @ x, atol=1e-12)


def test_any_kind_of_operand(tmp_path):
    matrix, mesh, x = random_matrix((30, 30)), mesh_of(3), np.arange(30)
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    A, other = (
        om.sparse.distribute(tmp_path / "a.mtx", mesh),
        om.sparse.distribute(matrix.T, mesh_of(2), "block"),
    )
    sharded = om.distribute_tensor(torch.arange(30), mesh, [om.Shard(0)])
    for operand in (x, x.tolist(), x[::-1].copy()[::-1], torch.arange(30.0), sharded, other.vector(x)):
        np.testing.assert_allclose(A @ operand, matrix @ x)
    np.testing.assert_allclose(A @ (A @ A.vector(1j * x).conj()), matrix @ (matrix @ (-1j * x)))
    np.testing.assert_allclose(A @ np.eye(30, 4), matrix[:, :4].toarray())
    np.testing.assert_allclose(om.sparse.distribute(matrix > 0.5, mesh) @ x, (matrix > 0.5) @ x)


def test_any_kind_of_matrix_and_partition():
    dense = torch.tensor(random_matrix((9, 9)).toarray())
    labels = [2, 0, 2, 2, 0, 0, 2, 0, 2]
    for matrix in (dense, dense.tolist(), dense.to_sparse(), sp.dok_matrix(dense.numpy())):
        A = om.sparse.distribute(matrix, mesh_of(3), labels)
        assert A.owners.tolist() == labels
        torch.testing.assert_close((A @ dense[0]).to_torch(), dense @ dense[0])
    with pytest.raises(ValueError, match="from 0 to 1"):
        om.sparse.distribute(dense, mesh_of(2), labels)


def test_each_ghost_is_sent_once_to_each_reader():
    matrix = random_matrix((80, 80))
    A = om.sparse.distribute(matrix, mesh_of(3))
    x, owners = A.vector(np.ones(80)), A.owners
    ghosts = {(owners[i], j) for i, j in zip(*matrix.nonzero()) if owners[i] != owners[j]}
    with om.profile() as profile:
        2 * (A @ x) + x
    assert profile.bytes_moved == 8 * len(ghosts)


@pytest.mark.parametrize("width", [200, 70])
def test_migration_moves_only_the_rows_that_change_owner(width):
    matrix, x = sp.eye_array(200, width, k=-1) + 2 * sp.eye_array(200, width), np.arange(float(width))
    A = om.sparse.distribute(matrix, mesh_of(3))
    before, old = A.owners, A.vector(x)
    new = om.partition.rebalance(A.partition, 1 + 0.5 * (before == 0))
    with om.profile() as profile:
        A.migrate(new)
    assert (A.owners != before).sum() == new.moved > 0
    assert profile.bytes_moved < 60 * new.moved + 400
    np.testing.assert_allclose(A @ old, matrix @ x)


def test_mistakes_are_named():
    A = om.sparse.distribute(random_matrix((6, 4)), mesh_of(2))
    with pytest.raises(ValueError, match="needs 4 entries"):
        A @ np.ones(6)
    with pytest.raises(ValueError, match="6 items in 3 parts"):
        A.migrate(om.partition.rcb(np.arange(6), 3))
    with pytest.raises(ValueError, match="partition is 'scotch'"):
        om.sparse.distribute(np.eye(2), mesh_of(2), "scotch")


@pytest.mark.skipif(not DATA.exists(), reason="needs the public data files")
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_public_matrices(workers):
    for row in csv.DictReader((DATA / "EXPECTED.tsv").read_text().splitlines(), delimiter="\t"):
        A = om.sparse.distribute(DATA / row["file"], mesh_of(workers))
        y = A @ A.vector(np.arange(1.0, A.shape[1] + 1))
        assert y.norm().item() == pytest.approx(float(row["norm2_A_x"]), rel=1e-10)
        assert y.sum().item() == pytest.approx(float(row["sum_A_x"]), rel=1e-8)
        if row["spd_or_hpd"] == "yes":
            result, expected = om.sparse.cg(A, A @ np.ones(A.shape[1])), int(row["jacobi_cg_iters"])
            assert result.converged and abs(result.iterations - expected) <= max(2, expected / 100)
            assert (result.x - 1).abs().max() < 1e-5
