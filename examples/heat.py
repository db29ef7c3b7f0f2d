"""Heat spreads from a hot disc into a plate with a hot edge, a cold edge and two insulated ones."""

import argparse

import matplotlib.pyplot as plt
import torch

import onemesh as om


@om.stencil(boundary=[(1.0, 0.0), "replicate"])
def heat(u, alpha):
    return u[0, 0] + alpha * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cells", type=int, default=1024)
parser.add_argument("--steps", type=int, default=8000)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="heat.png")
args = parser.parse_args()

mesh, placements = om.decompose((args.cells, args.cells), args.workers, args.device)
x = torch.linspace(-1, 1, args.cells)
u = om.distribute_tensor((x[:, None] ** 2 + x**2 < 0.1).float(), mesh, placements)

u = heat.iterate(u, 0.2, steps=args.steps)

print(f"mean temperature {u.mean():.5f}")
plt.colorbar(plt.imshow(u.numpy(), cmap="inferno"), label="temperature")
plt.title(f"After {args.steps} steps")
plt.savefig(args.output)
print(f"saved {args.output}")
