"""Time per Jacobi CG iteration on a 7-point matrix with 2 million rows, against SciPy, PETSc and CuPy.

PETSc needs petsc4py, here or in the Python that PETSC_PYTHON names, and an `mpiexec` beside that Python.
"""

import os
import shutil
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from harness import medians, not_run, report

import onemesh as om

SIDE, ITERATIONS, ROUNDS = 126, 60, 5
CASE = f"CG iteration, 7-point matrix, {SIDE**3:,} rows"


def laplacian():
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
    return scipy.sparse.kronsum(scipy.sparse.kronsum(line, line), line, format="csr")


def with_onemesh(matrix, b, mesh):
    A = om.sparse.distribute(matrix, mesh)
    vector = A.vector(b)
    return lambda: om.sparse.cg(A, vector, rtol=0, maxiter=ITERATIONS).x.norm().item()


def with_library(linalg, matrix, b):
    inverse = 1 / matrix.diagonal()
    jacobi = linalg.LinearOperator(matrix.shape, matvec=lambda r: inverse * r, dtype=matrix.dtype)
    return lambda: float((linalg.cg(matrix, b, rtol=0, maxiter=ITERATIONS, M=jacobi)[0] ** 2).sum()) ** 0.5


def with_petsc():
    python = os.environ.get("PETSC_PYTHON") or (sys.executable if find_spec("petsc4py") else None)
    mpiexec = python and (shutil.which("mpiexec", path=Path(python).parent) or shutil.which("mpiexec"))
    if not mpiexec:
        not_run("PETSc", "there is no petsc4py, here or in `PETSC_PYTHON`")
        return None
    command = [
        mpiexec,
        "-n",
        "2",
        python,
        Path(__file__).with_name("petsc_cg.py"),
        str(SIDE),
        str(ITERATIONS),
    ]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )


def compare(case, contenders, targets):
    norms = {}
    times = medians(
        {n: lambda n=n, run=run: norms.update({n: run()}) for n, run in contenders.items()}, ROUNDS
    )
    np.testing.assert_allclose(list(norms.values()), norms["onemesh"], rtol=1e-9)
    for peer in list(contenders)[1:]:
        report(case, peer, times["onemesh"] / ITERATIONS, times[peer] / ITERATIONS, targets[peer])


def main():
    warnings.simplefilter("ignore", om.sparse.ConvergenceWarning)
    matrix, b, petsc = laplacian(), np.cos(np.arange(SIDE**3)), with_petsc()

    def ask_petsc():
        print("solve", file=petsc.stdin, flush=True)
        return float(petsc.stdout.readline())

    contenders = {"onemesh": with_onemesh(matrix, b, om.init_device_mesh("cpu", (2,)))}
    contenders["SciPy"] = with_library(scipy.sparse.linalg, matrix, b)
    contenders |= {"PETSc, 2 ranks": ask_petsc} if petsc else {}
    try:
        compare(f"{CASE}, 2 workers", contenders, {"SciPy": 2, "PETSc, 2 ranks": 1})
    finally:
        if petsc:
            petsc.communicate()
    if not (torch.cuda.is_available() and find_spec("cupy")):
        not_run("CG against CuPy (target 1.5×)", "it needs a GPU and cupy")
        return
    import cupy
    import cupyx.scipy.sparse.linalg

    on_gpu = cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(matrix))
    contenders = {"onemesh": with_onemesh(matrix, b, om.init_device_mesh("cuda", (1,)))}
    contenders["CuPy"] = with_library(cupyx.scipy.sparse.linalg, on_gpu, cupy.asarray(b))
    compare(f"{CASE}, 1 GPU", contenders, {"CuPy": 1.5})


if __name__ == "__main__":
    main()
