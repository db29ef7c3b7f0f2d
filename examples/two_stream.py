"""The two-stream instability by particle-in-cell: two cold beams of electrons, in units of their plasma frequency."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--particles", type=int, default=40_000)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="two_stream.png")
args = parser.parse_args()

# With beams at speeds of ±1, this wave number grows fastest, at the rate 1/√8.
WAVE_NUMBER, THEORY = (3 / 8) ** 0.5, 8**-0.5
LENGTH, POINTS, DT, STEPS = 2 * np.pi / WAVE_NUMBER, 128, 0.1, 400

mesh, placements = om.decompose((POINTS,), args.workers, args.device)
count = args.particles // 2
x = np.repeat((np.arange(count) + 0.5) * LENGTH / count, 2)
electrons = om.Particles(
    x + 1e-5 * np.sin(WAVE_NUMBER * x), mesh, LENGTH, 1, fields={"v": np.tile([1.0, -1.0], count)}
)
grid = om.zeros(POINTS, dtype=torch.float64, device_mesh=mesh, placements=placements)

amplitudes = []
for step in range(STEPS):
    charge = 1 - electrons.deposit(POINTS / len(electrons), like=grid)  # with the ions, which stay
    field = (charge.cumsum(0) - charge / 2) * (LENGTH / POINTS)  # Gauss's law
    field -= field.mean()
    electrons["v"] -= DT * electrons.sample(field)
    electrons.positions += DT * electrons["v"][:, None]
    amplitudes.append(field.square().mean().sqrt())
    if step % 10 == 0:
        electrons.migrate()  # Most then lie over their own worker's piece again.

times, amplitudes = DT * np.arange(STEPS), torch.stack(amplitudes).numpy()
linear = (amplitudes > 1e-3) & (np.maximum.accumulate(amplitudes) < 0.05)
rate, level = np.polyfit(times[linear], np.log(amplitudes[linear]), 1)
print(f"growth rate {rate:.4f}; theory gives {THEORY:.4f}, so it is off by {abs(rate / THEORY - 1):.1%}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4))
left.scatter(
    electrons.positions[:, 0].numpy() % LENGTH,
    electrons["v"].numpy(),
    0.2,
    np.arange(2 * count) % 2,
    cmap="coolwarm",
)
left.set(xlabel="x", ylabel="velocity")
right.semilogy(times, amplitudes, label="simulated")
right.semilogy(times[linear], np.exp(level + THEORY * times[linear]), "--", label="theory")
right.set(xlabel="time", ylabel="electric field")
right.legend()
figure.savefig(args.output)
print(f"saved {args.output}")
