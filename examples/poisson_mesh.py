"""Poisson's equation, -Δu = 1, on an unstructured mesh of a ring, by linear finite elements."""

import argparse

import numpy as np
import scipy.sparse
from matplotlib.figure import Figure
from scipy.spatial import Delaunay

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workers", type=int, default=4)
parser.add_argument("--points", type=int, default=20_000)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="poisson_mesh.png")
options = parser.parse_args()

# Points on both rims, and a sunflower's spiral between them. Triangles that span the hole are dropped.
INNER = 0.3
gap = np.sqrt(np.pi / options.points)
rims = [r * np.exp(2j * np.pi * np.linspace(0, 1, int(7 * r / gap), endpoint=False)) for r in (INNER, 1)]
radii = np.sqrt(np.linspace((INNER + gap / 2) ** 2, (1 - gap / 2) ** 2, options.points))
z = np.concatenate([radii * np.exp(2.39996323j * np.arange(options.points)), *rims])
triangles = Delaunay(np.column_stack([z.real, z.imag])).simplices
triangles = triangles[np.abs(z[triangles].mean(1)) > INNER]

# A triangle's stiffness is the dot products of its edges, over four times its area.
edges = z[triangles[:, [2, 0, 1]]] - z[triangles[:, [1, 2, 0]]]
areas = np.abs((edges[:, 0].conj() * edges[:, 1]).imag) / 2
stiffness = (edges[:, :, None].conj() * edges[:, None, :]).real / (4 * areas[:, None, None])
places = (np.repeat(triangles, 3, axis=1).ravel(), np.tile(triangles, 3).ravel())
inside = slice(options.points)  # u is 0 on the rims
matrix = scipy.sparse.csr_array((stiffness.ravel(), places))[inside, inside]
load = np.bincount(triangles.ravel(), np.repeat(areas / 3, 3))[inside]

mesh = om.init_device_mesh(options.device, (options.workers,))
A = om.sparse.distribute(matrix, mesh)
solution = om.sparse.cg(A, A.vector(load), preconditioner="amg")
u = solution.x.numpy()

exact = (1 - radii**2 - (1 - INNER**2) * np.log(radii) / np.log(INNER)) / 4
print(A.partition)
print(solution.message)
print(f"largest error, relative to the exact solution's peak: {np.abs(u - exact).max() / exact.max():.1e}")

figure = Figure(figsize=(10, 4.4), layout="constrained")
left, right = figure.subplots(
    1, 2, subplot_kw={"aspect": "equal", "xticks": [-1, 0, 1], "yticks": [-1, 0, 1]}
)
left.scatter(z.real[inside], z.imag[inside], c=A.owners, s=8e4 / options.points, cmap="Set2", linewidths=0)
left.set_title("The worker that owns each node")
figure.colorbar(right.tricontourf(z.real, z.imag, triangles, np.pad(u, (0, len(z) - len(u))), levels=20))
right.set_title("u")
figure.savefig(options.output, dpi=120)
print(f"saved {options.output}")
