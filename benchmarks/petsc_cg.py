"""PETSc's side of bench_cg.py, under mpiexec: for each line on stdin, it solves and prints the norm of x."""

import sys
import time

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

side, iterations = map(int, sys.argv[1:])
b = PETSc.Vec().createMPI(side**3)
rows = np.arange(*b.getOwnershipRange())
b.array[:] = np.cos(rows)
offsets = np.array([-(side**2), -side, -1, 0, 1, side, side**2])
below = [rows // step % side > 0 for step in (side**2, side, 1)]
above = [rows // step % side < side - 1 for step in (1, side, side**2)]
present = np.column_stack([*below, np.ones(len(rows), bool), *above])
starts = np.concatenate([[0], present.sum(1).cumsum()]).astype(PETSc.IntType)
columns = (rows[:, None] + offsets)[present].astype(PETSc.IntType)
values = np.broadcast_to(np.where(offsets, -1.0, 6.0), present.shape)[present]

solver = PETSc.KSP().create()
solver.setOperators(PETSc.Mat().createAIJ([b.getSizes()] * 2, csr=(starts, columns, values)))
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
solver.setTolerances(rtol=0, atol=0, max_it=iterations)
x, world = b.duplicate(), MPI.COMM_WORLD
while True:
    more = world.rank == 0 and bool(sys.stdin.readline())
    # MPI waits by spinning, which would take a core from the other contenders.
    arrival = world.Ibarrier()
    while not arrival.Test():
        time.sleep(0.002)
    if not world.bcast(more):
        break
    solver.solve(b, x)
    PETSc.Sys.Print(repr(x.norm()))
    sys.stdout.flush()
