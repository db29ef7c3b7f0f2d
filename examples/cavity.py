"""The lid-driven cavity at Re 100, by stream function and vorticity, iterated to its steady state."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch

import onemesh as om

# u on the line x = 0.5, by y (Ghia, Ghia and Shin 1982).
PUBLISHED = {
    0.1719: -0.10150,
    0.4531: -0.21090,
    0.5: -0.20581,
    0.7344: 0.00332,
    0.8516: 0.23151,
    0.9531: 0.68717,
}


# The grid holds the inner nodes, as [y, x]. Beyond it `fluid` is 0, and `speed` is that of the wall.
@om.stencil(boundary={"psi": 0, "fluid": 0, "speed": [(0, 1), 0]})
def relax(psi, omega, fluid, speed, h, reynolds):
    def vorticity(*offset):
        on_wall = -2 / h**2 * psi[0, 0] - 2 / h * speed[offset]
        return torch.where(fluid[offset], omega[offset], on_wall)

    north, south, east, west = vorticity(1, 0), vorticity(-1, 0), vorticity(0, 1), vorticity(0, -1)
    advection = (psi[1, 0] - psi[-1, 0]) * (east - west) - (psi[0, 1] - psi[0, -1]) * (north - south)
    diffusion = north + south + east + west - 4 * omega[0, 0]
    poisson = psi[1, 0] + psi[-1, 0] + psi[0, 1] + psi[0, -1] - 4 * psi[0, 0] + h**2 * omega[0, 0]
    return psi[0, 0] + 0.2 * poisson, omega[0, 0] + 0.1 * (diffusion - reynolds / 4 * advection)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cells", type=int, default=96)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="cavity.png")
args = parser.parse_args()

shape, h = (args.cells - 1, args.cells - 1), 1 / args.cells
mesh, placements = om.decompose(shape, args.workers, args.device)
zeros = om.zeros(shape, dtype=torch.float64, device_mesh=mesh, placements=placements)

solution = relax.solve(zeros, zeros, zeros == 0, zeros, h, 100, tolerance=1e-7, every=500)

print(f"converged: {solution.converged}, after {solution.steps} steps")
nodes, psi = np.linspace(0, 1, args.cells + 1), np.pad(solution.fields[0].numpy(), 1)
u = np.gradient(psi[:, args.cells // 2], h)
u[0], u[-1] = 0, 1
error = max(abs(np.interp(y, nodes, u) - value) for y, value in PUBLISHED.items())
print(f"largest difference from the published values: {error:.4f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 5))
left.contour(nodes, nodes, psi, [*np.linspace(-0.1, -0.01, 7), -1e-3, -1e-4, 1e-7, 1e-6], linestyles="solid")
left.set(title="Streamlines", aspect="equal")
right.plot(u, nodes, label="onemesh")
right.plot(list(PUBLISHED.values()), list(PUBLISHED), "o", label="Ghia, Ghia and Shin")
right.set(title="On x = 0.5", xlabel="u", ylabel="y")
right.legend()
figure.savefig(args.output)
print(f"saved {args.output}")
