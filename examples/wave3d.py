"""A pulse of sound meets a faster layer, in 3-D and to 8th order in space."""

import argparse

import matplotlib.pyplot as plt
import torch

import onemesh as om

WEIGHTS = [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]


@om.stencil(boundary=0)
def wave(u, previous, courant_squared):
    laplacian = 3 * WEIGHTS[0] * u[0, 0, 0]
    for r in range(1, 5):
        laplacian += WEIGHTS[r] * (
            u[r, 0, 0] + u[-r, 0, 0] + u[0, r, 0] + u[0, -r, 0] + u[0, 0, r] + u[0, 0, -r]
        )
    return 2 * u[0, 0, 0] - previous[0, 0, 0] + courant_squared[0, 0, 0] * laplacian, u[0, 0, 0]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cells", type=int, default=160)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="wave.png")
args = parser.parse_args()

n = args.cells
mesh, placements = om.decompose((n, n, n), args.workers, args.device, halo=4)
z, y, x = torch.meshgrid(*[torch.arange(n) - n // 2] * 3, indexing="ij")
pulse = om.distribute_tensor(torch.exp(-(x**2 + y**2 + z**2) / 9), mesh, placements)
courant_squared = om.distribute_tensor(torch.where(z > n / 8, 0.4, 0.25) ** 2, mesh, placements)

u, _ = wave.iterate(pulse, pulse, courant_squared, steps=n)

# Away from the layer, the front has gone a quarter of a cell a step.
distance = torch.arange(n // 2, 0, -1)
line = (u[: n // 2, n // 2, n // 2].to_torch() * distance)[distance > n / 8]
front = n // 2 - int(line.argmax() + line.argmin()) / 2
print(f"front at {front:.1f} cells, expected {n / 4:.1f}")
section = u[:, n // 2].numpy()
plt.colorbar(
    plt.imshow(section, cmap="RdBu", vmin=-abs(section).max(), vmax=abs(section).max()), label="pressure"
)
plt.axhline(n // 2 + n / 8, color="gray", linestyle=":")
plt.savefig(args.output)
print(f"saved {args.output}")
