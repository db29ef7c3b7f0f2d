"""A Lennard-Jones crystal melts: LAMMPS's `melt` example, with velocity Verlet steps."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--cells", type=int, default=10, help="along each side; a cell has four atoms")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="lennard_jones.png")
options = parser.parse_args()
DENSITY, TEMPERATURE, CUTOFF, DT = 0.8442, 3.0, 2.5, 0.005


def lennard_jones(r):
    """The force and the energy of a pair. This runs once, on a symbol, and becomes a kernel."""
    r6 = r**-6
    return 24 * r6 * (2 * r6 - 1) / r, 4 * r6 * (r6 - 1)


spacing = (4 / DENSITY) ** (1 / 3)
corners = np.indices((options.cells,) * 3).reshape(3, -1).T
faces = [[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
lattice = spacing * (corners[:, None] + faces).reshape(-1, 3)
velocity = np.random.default_rng(0).normal(size=lattice.shape)
velocity -= velocity.mean(0)
velocity *= np.sqrt(TEMPERATURE / velocity.var())

mesh = om.init_device_mesh(options.device, (options.workers,))
atoms = om.Particles(lattice, mesh, options.cells * spacing, CUTOFF, fields={"velocity": velocity})
forces, energies = atoms.pair_forces(lennard_jones)
history = []
for step in range(options.steps + 1):
    if step:
        atoms["velocity"] += DT / 2 * forces
        atoms.positions += DT * atoms["velocity"]
        forces, energies = atoms.pair_forces(lennard_jones)
        atoms["velocity"] += DT / 2 * forces
    if step % 10 == 0:
        potential, kinetic = energies.mean().item(), 1.5 * atoms["velocity"].square().mean().item()
        history.append((step, potential, kinetic, potential + kinetic))
    if step % 100 == 0:
        print(
            f"step {step:5}  atoms {sum(atoms.counts)}  potential {potential:.7f}  total {potential + kinetic:.7f}"
        )

atoms.migrate()
x, y, z = atoms.positions.numpy().T
figure = Figure(figsize=(10, 4.4), layout="constrained")
left, right = figure.subplots(1, 2)
slab = z < 2 * spacing
left.scatter(
    x[slab], y[slab], c=atoms.owners[slab], s=4000 / options.cells**2, cmap="Set2", edgecolors="gray"
)
left.set(title="A slab of the melt, coloured by worker", aspect="equal")
right.plot(np.array(history)[:, 0], np.array(history)[:, 1:], label=["potential", "kinetic", "total"])
right.set(title="Energy of an atom", xlabel="step")
right.legend()
figure.savefig(options.output, dpi=120)
print(f"saved {options.output}")
