"""Sod's shock tube: WENO5, Lax-Friedrichs splitting, third-order Runge-Kutta, and a CFL limit, all in one scan."""

import argparse

import matplotlib.pyplot as plt
import torch

import onemesh as om

GAMMA, END, COURANT = 1.4, 0.2, 0.5


def pressure(rho, momentum, energy):
    return (GAMMA - 1) * (energy - momentum**2 / rho / 2)


def weno5(a, b, c, d, e):
    """The value between c and d, seen from c's side."""
    guesses = [2 * a - 7 * b + 11 * c, 5 * c - b + 2 * d, 2 * c + 5 * d - e]
    roughness = [
        13 / 12 * (a - 2 * b + c) ** 2 + (a - 4 * b + 3 * c) ** 2 / 4,
        13 / 12 * (b - 2 * c + d) ** 2 + (b - d) ** 2 / 4,
        13 / 12 * (c - 2 * d + e) ** 2 + (3 * c - 4 * d + e) ** 2 / 4,
    ]
    weights = [ideal / (1e-6 + rough) ** 2 for ideal, rough in zip((0.1, 0.6, 0.3), roughness)]
    return sum(weight * guess for weight, guess in zip(weights, guesses)) / (6 * sum(weights))


@om.stencil(boundary="replicate")
def face_fluxes(rho, momentum, energy, fastest):
    """Through each cell's right face."""
    rightwards, leftwards = [], []
    for i in range(-2, 4):
        state = rho[i], momentum[i], energy[i]
        u, p = momentum[i] / rho[i], pressure(*state)
        flux = momentum[i], momentum[i] * u + p, (energy[i] + p) * u
        rightwards.append([(f + fastest * q) / 2 for f, q in zip(flux, state)])
        leftwards.append([(f - fastest * q) / 2 for f, q in zip(flux, state)])
    return [weno5(*right[:5]) + weno5(*left[:0:-1]) for right, left in zip(zip(*rightwards), zip(*leftwards))]


@om.stencil(boundary="replicate")
def stage(start, now, flux, weight, dt_over_dx):
    return (1 - weight) * start[0] + weight * (now[0] - dt_over_dx * (flux[0] - flux[-1]))


@om.stencil
def signal_speed(rho, momentum, energy):
    return abs(momentum[0] / rho[0]) + torch.sqrt(GAMMA * pressure(rho[0], momentum[0], energy[0]) / rho[0])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cells", type=int, default=400)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--output", default="sod.png")
args = parser.parse_args()

mesh, placements = om.decompose((args.cells,), args.workers, args.device, halo=3)
x = (torch.arange(args.cells, dtype=torch.float64) + 0.5) / args.cells
sides = [(1.0, 0.125), (0.0, 0.0), (1 / (GAMMA - 1), 0.1 / (GAMMA - 1))]
state = [om.distribute_tensor(torch.where(x < 0.5, *x.new_tensor(pair)), mesh, placements) for pair in sides]


def step(carry, _):
    start, time = carry
    fastest = signal_speed(*start).max()
    dt = torch.minimum(COURANT / args.cells / fastest, END - time)  # Steps after the end change nothing.
    state = start
    for weight in (1, 1 / 4, 2 / 3):
        fluxes = face_fluxes(*state, fastest)
        state = [stage(*fields, weight, dt * args.cells) for fields in zip(start, state, fluxes)]
    return (state, time + dt), state[0].mean()


time = x.new_zeros(())
while time < END:
    (state, time), masses = om.scan(step, (state, time), length=args.cells // 4)

rho, momentum, energy = (field.to_torch() for field in state)
profiles = {"density": rho, "velocity": momentum / rho, "pressure": pressure(rho, momentum, energy)}
print(f"mass {masses[-1]:.6f}")
# The exact values between the rarefaction and the shock, on either side of the contact.
for name, at, exact in [
    ("pressure", 0.68, 0.303130),
    ("velocity", 0.68, 0.927453),
    ("density", 0.58, 0.426319),
    ("density", 0.77, 0.265574),
]:
    value = profiles[name][int(at * args.cells)]
    print(f"{name} at {at}: {value:.6f}, off by {abs(value / exact - 1):.3%}")

figure, plots = plt.subplots(1, 3, figsize=(12, 4))
for plot, (name, values) in zip(plots, profiles.items()):
    plot.plot(x, values, ".-", markersize=2)
    plot.set(title=name, xlabel="x")
figure.savefig(args.output)
print(f"saved {args.output}")
