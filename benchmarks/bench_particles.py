"""Time and memory for each atom of a Lennard-Jones melt, at one size and at ten times that size."""

from pathlib import Path

import numpy as np
from harness import bound, medians, report

import onemesh as om

STEPS, DT, SPACING = 20, 0.005, (4 / 0.8442) ** (1 / 3)
FCC = [[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
SMALL, LARGE = (20, 20, 20), (40, 40, 50)  # cells of four atoms


def lennard_jones(r):
    r6 = r**-6
    return 24 * r6 * (2 * r6 - 1) / r, 4 * r6 * (r6 - 1)


class Melt:
    def __init__(self, cells, mesh):
        corners = np.indices(cells).reshape(3, -1).T
        lattice = SPACING * (corners[:, None] + FCC).reshape(-1, 3)
        velocity = np.random.default_rng(0).normal(0, 3**0.5, lattice.shape)
        self.atoms = om.Particles(
            lattice, mesh, SPACING * np.array(cells), 2.5, fields={"velocity": velocity}
        )
        self.forces, energies = self.atoms.pair_forces(lennard_jones)
        np.testing.assert_allclose(energies.mean().item(), -6.7733681, atol=1e-7)
        self.energy = self.total(energies)

    def total(self, energies):
        return (energies.mean() + 1.5 * self.atoms["velocity"].square().mean()).item()

    def run(self):
        atoms = self.atoms
        for _ in range(STEPS):
            atoms["velocity"] += DT / 2 * self.forces
            atoms.positions += DT * atoms["velocity"]
            self.forces, energies = atoms.pair_forces(lennard_jones)
            atoms["velocity"] += DT / 2 * self.forces
        np.testing.assert_allclose(self.total(energies), self.energy, atol=0.03)


def resident_bytes(key):
    lines = (line for w in om.workers() for line in Path(f"/proc/{w.pid}/status").read_text().splitlines())
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(key))


def main():
    mesh = om.init_device_mesh("cpu", (2,))
    Melt((6, 6, 6), mesh).run()  # loads the kernels, and the parts of torch that they need
    melts, peaks = {}, {}
    for name, cells in (("small", SMALL), ("large", LARGE)):
        before = resident_bytes("VmRSS")
        melt = melts[name] = Melt(cells, mesh)
        melt.run()
        peak = peaks[name] = (resident_bytes("VmHWM") - before) / len(melt.atoms)
        print(f"{len(melt.atoms):,} atoms: the workers' memory peaks at {peak:.0f} bytes an atom")
    ratio = peaks["small"] / peaks["large"]
    bound("Melt, memory for an atom, small over large", f"{ratio:.2f}×", "0.85×", ratio >= 0.85)
    times = medians({name: melt.run for name, melt in melts.items()}, rounds=3, warmup=0)
    small, large = (times[name] / STEPS / len(melt.atoms) for name, melt in melts.items())
    count = len(melts["large"].atoms)
    report(f"Melt, one atom's step among {count:,}, 2 workers", "a tenth as many atoms", large, small, 0.85)


if __name__ == "__main__":
    main()
