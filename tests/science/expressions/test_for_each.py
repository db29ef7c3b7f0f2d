"""The generated loops of the solvers and of particles, on the paths that CPU workers do not take."""

import shutil
import subprocess

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from onemesh.comm.endpoint import Endpoint
from onemesh.devices import nvrtc
from onemesh.science.expressions import for_each
from onemesh.science.expressions.tracing import Tracer
from onemesh.science.particles.pairs import find_neighbours, sum_forces
from onemesh.science.sparse.worker.block import build
from onemesh.science.sparse.worker.formats import Csr
from onemesh.science.sparse.worker.solvers import Settings, solve_rows


@pytest.fixture
def comm():
    endpoint = Endpoint(0)
    yield endpoint.group((0,))
    endpoint.close()


def solves(comm, method, dtype, size=30):
    matrix = sp.diags_array([-1, 4, -1], offsets=[-1, 0, 1], shape=(size, size), dtype=dtype, format="csr")
    b = matrix @ np.sqrt(np.arange(size, dtype=dtype) - 9 * (dtype is complex))
    entries = torch.from_numpy(matrix.indices), torch.from_numpy(matrix.data)
    block = build(comm, np.diff(matrix.indptr), *entries, np.zeros(size, np.int32))
    x, _ = solve_rows(comm, block, torch.from_numpy(b), None, "jacobi", Settings(method, 1e-13, 99, 20))
    np.testing.assert_allclose(matrix @ x.numpy(), b, atol=1e-7)


@pytest.mark.parametrize("method", ["cg", "bicgstab", "gmres"])
@pytest.mark.parametrize("dtype", [float, complex])
def test_solvers_need_no_compiler(comm, method, dtype, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    solves(comm, method, dtype)
    starts, columns, rows = torch.tensor([0, 2]), torch.tensor([0, 1]), torch.tensor([2])
    y, sums = torch.ones(3), torch.zeros(1, dtype=torch.float64)
    Csr(starts, columns, torch.tensor([2.0, 3]), rows).bind(torch.ones(2), y, torch.arange(3.0), sums)()
    assert (y.tolist(), sums.item()) == ([1, 1, 6], 10)


def test_threads_share_a_long_loop(comm, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    solves(comm, "cg", float, 20_000)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_loops_compile_for_a_gpu(comm, monkeypatch, tmp_path):
    sources, c_source = set(), for_each.c_source
    monkeypatch.setattr(
        for_each, "c_source", lambda *a: sources.add(for_each.cuda_source(*a)) or c_source(*a)
    )
    solves(comm, "bicgstab", float)
    tracer, positions = Tracer(), torch.rand(9, 3)
    program, scalars = tracer.finish([torch.exp(tracer.load(0)) * tracer.load(2, (1,)), 2])
    sum_forces(find_neighbours(positions, 9, 0.5), positions, 3, 0.4, program, scalars)
    sources = {source for source in sources if "columns[" not in source}  # products are cuSPARSE's there
    spaces = [
        f"namespace n{k} {{\n{source.replace(' loop(', f' loop{k}(')}\n}}" for k, source in enumerate(sources)
    ]
    (tmp_path / "all.cu").write_text("\n".join(spaces))
    subprocess.run(["nvcc", *nvrtc.OPTIONS, "-w", "-arch=sm_90", "--ptx", "all.cu"], cwd=tmp_path, check=True)
    assert (tmp_path / "all.ptx").read_text().count(".entry loop") == len(sources) >= 8
