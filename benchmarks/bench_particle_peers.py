"""LAMMPS's own Lennard-Jones benchmark against LAMMPS on 2 ranks; `deposit` and `sample` against plain torch.

LAMMPS may live in another environment, with MPICH: LAMMPS_PYTHON names that one's interpreter.
"""

import importlib.util
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from bench_particles import DT, FCC, SPACING, lennard_jones
from harness import medians, not_run, report

import onemesh as om

STEPS, TEMPERATURE = 100, 1.44
# Lists are rebuilt when an atom has moved half the skin, as ours are, so that neither side misses a pair.
INPUT = f"""units lj
lattice fcc 0.8442
region box block 0 20 0 20 0 20
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create {TEMPERATURE} 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
neighbor 0.3 bin
neigh_modify delay 0 every 1 check yes
fix 1 all nve
run {STEPS}"""


def melt_in_lammps(python):
    """The seconds of its loop, and its last temperature."""
    program = "from mpi4py import MPI; from lammps import lammps; "
    program += f"lammps(cmdargs=['-log', 'none']).commands_string({INPUT!r})"
    command = [Path(python).with_name("mpiexec"), "-n", "2", python, "-c", program]
    text = subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    ).stdout
    temperature, seconds = re.search(
        rf"^ *{STEPS} +(\S+).*\nLoop time of (\S+) on 2 procs", text, re.MULTILINE
    ).groups()
    return float(seconds), float(temperature)


def melt(mesh):
    lattice = SPACING * (np.indices((20,) * 3).reshape(3, -1).T[:, None] + FCC).reshape(-1, 3)
    v = np.random.default_rng(0).uniform(-1, 1, lattice.shape)
    atoms = om.Particles(lattice, mesh, 20 * SPACING, 2.5, fields={"v": v * (TEMPERATURE / v.var()) ** 0.5})

    def force(r):
        return lennard_jones(r)[0]

    forces = atoms.pair_forces(force)
    om.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        atoms["v"] += DT / 2 * forces
        atoms.positions += DT * atoms["v"]
        forces = atoms.pair_forces(force)
        atoms["v"] += DT / 2 * forces
    om.synchronize()
    return time.perf_counter() - start, atoms["v"].square().mean().item()


def plain_transfers(x, weights, field):
    cells, size = x.floor().long(), len(field)
    above, charge, values = x - cells, torch.zeros_like(field), 0
    for corner in itertools.product((0, 1), repeat=2):
        first, second = (above[:, axis] if up else 1 - above[:, axis] for axis, up in enumerate(corner))
        shares, at = first * second, tuple((cells[:, axis] + up) % size for axis, up in enumerate(corner))
        charge.index_put_(at, shares * weights, accumulate=True)
        values = values + shares * field[at]
    return charge, values


def transfers(mesh):
    x, weights, field = (
        256 * torch.rand(10**6, 2).double(),
        torch.rand(10**6).double(),
        torch.randn(256, 256).double(),
    )
    particles = om.Particles(x, mesh, 256, 0.1, fields={"weight": weights})
    expected = plain_transfers(x, weights, field)
    torch.set_num_threads(2)
    for dim in (0, 1):  # The particles' regions follow one of these cuts, and lie across the other.
        grid = om.distribute_tensor(field, mesh, [om.Shard(dim)])

        def ours(grid=grid):
            results = particles.deposit(particles["weight"], grid), particles.sample(grid)
            om.synchronize()
            return results

        torch.testing.assert_close(tuple(result.to_torch() for result in ours()), expected)
        seconds = medians({"ours": ours, "torch": lambda: plain_transfers(x, weights, field)}, rounds=7)
        case = f"Deposit and sample, a million particles on 256² split along axis {dim}"
        report(case, "plain torch on 2 threads", seconds["ours"], seconds["torch"], 2)


def main():
    mesh = om.init_device_mesh("cpu", (2,))
    if python := os.environ.get("LAMMPS_PYTHON") or (importlib.util.find_spec("lammps") and sys.executable):
        ours, theirs = zip(*[(melt(mesh), melt_in_lammps(python)) for _ in range(5)])
        np.testing.assert_allclose(ours[0][1], theirs[0][1], rtol=0.02)
        seconds = [statistics.median(seconds for seconds, _ in runs) for runs in (ours, theirs)]
        report(f"Lennard-Jones melt, 32,000 atoms, {STEPS} steps", "LAMMPS on 2 ranks", *seconds, 1)
    else:
        not_run("the melt against LAMMPS", "it is neither installed nor in `LAMMPS_PYTHON`")
    transfers(mesh)


if __name__ == "__main__":
    main()
