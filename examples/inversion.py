"""Full-waveform inversion: finds the speed of sound in a body from what receivers record, with a torch optimizer."""

import argparse

import matplotlib.pyplot as plt
import torch

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cells", type=int, default=100)
parser.add_argument("--iterations", type=int, default=15)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="inversion.png")
args = parser.parse_args()
n, margin = args.cells, args.cells // 8


@om.stencil
def wave(u, previous, speed, damping):
    """`u` has a first dimension for the shots, which share the speed and the damping."""
    near, far = (u[r, 0] + u[-r, 0] + u[0, r] + u[0, -r] for r in (1, 2))
    laplacian = 4 / 3 * near - far / 12 - 5 * u[0, 0]
    return (2 * u[0, 0] - (1 - damping[0, 0]) * previous[0, 0] + speed[0, 0] ** 2 * laplacian) / (
        1 + damping[0, 0]
    )


mesh, placements = om.decompose((n, n), args.workers, args.device, halo=2)
x = torch.linspace(0, 1, n)
edge = (1 - 8 * torch.minimum(x, 1 - x)).clamp(min=0) ** 2 * 12 / n
damping = om.distribute_tensor(edge[:, None] + edge, mesh, placements)
true = 0.4 + 0.06 * torch.exp(-((((x[:, None] - 0.45) ** 2 + (x - 0.55) ** 2) / 0.15**2) ** 2))

# One shot from the middle of each side, and receivers all round.
sources = (
    torch.arange(4),
    *torch.tensor([[margin, -margin, n // 2, n // 2], [n // 2, n // 2, margin, -margin]]),
)
phase = (torch.pi * 3 / n * (torch.arange(3 * n) - 0.4 * n)) ** 2
wavelet = (1 - 2 * phase) * torch.exp(-phase)


def recorded(speed):
    def step(fields, amplitude):
        new = wave(*fields, speed, damping)
        new[sources] += amplitude
        return (new, fields[0]), [new[:, at] for at in (margin, -margin)] + [
            new[:, :, at] for at in (margin, -margin)
        ]

    rest = torch.zeros_like(damping.expand(4, n, n))
    return om.scan(step, (rest, rest), wavelet)[1]


def misfit():
    optimizer.zero_grad()
    loss = sum(
        (ours - seen).square().sum() for ours, seen in zip(recorded(0.4 + 0.1 * change * inside), observed)
    )
    loss.backward()
    losses.append(loss.item())
    return loss


observed, losses = recorded(om.distribute_tensor(true, mesh, placements)), []
inside = om.distribute_tensor(torch.hypot(x[:, None] - 0.5, x - 0.5) < 0.32, mesh, placements)
change = om.zeros(n, n, device_mesh=mesh, placements=placements, requires_grad=True)
optimizer = torch.optim.LBFGS([change], max_iter=args.iterations, line_search_fn="strong_wolfe")
optimizer.step(misfit)
found = (0.4 + 0.1 * change * inside).to_torch()
error = ((found - true).norm() / (0.4 - true).norm()).item()
print(f"misfit {losses[0]:.3g} -> {min(losses):.3g}; {error:.0%} of the first guess's error is left")

figure, plots = plt.subplots(1, 3, figsize=(13, 4))
for plot, title, speed in zip(plots, ("true speed", "recovered"), (true, found)):
    figure.colorbar(plot.imshow(speed.numpy(), vmin=0.39, vmax=0.47))
    plot.set(title=title)
plots[2].semilogy(losses)
plots[2].set(title="misfit", xlabel="evaluation")
figure.savefig(args.output)
print(f"saved {args.output}")
