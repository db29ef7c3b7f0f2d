"""A seismic shot by `om.scan`, and its gradient, against Devito: 8th order, a source, receivers and damping.

Devito pins NumPy, so it may live in another environment: DEVITO_PYTHON names that one's interpreter.
"""

import tempfile

import numpy as np
import torch
from bench_stencil import CORES, WEIGHTS, devito_python, peer
from harness import bound, medians, not_run, report

import onemesh as om


@om.stencil
def wave(u, previous, speed, damping):
    axes, here = range(u.ndim), (0,) * u.ndim
    laplacian = u.ndim * WEIGHTS[0] * u[here]
    for r in range(1, 5):
        ring = (u[tuple(by * (other == axis) for other in axes)] for axis in axes for by in (r, -r))
        laplacian = laplacian + WEIGHTS[r] * sum(ring)
    return (2 * u[here] - (1 - damping[here]) * previous[here] + speed[here] * laplacian) / (
        1 + damping[here]
    )


def problem_of(size, ndim, steps):
    x, middle = np.arange(size), (size // 2,) * (ndim - 2)
    edge = 0.05 * np.maximum(0, 1 - np.minimum(x, size - 1 - x) / 20) ** 2
    phase = (np.pi * 0.03 * (np.arange(steps) - 35)) ** 2
    return {
        "speed": np.broadcast_to(np.where(x > size // 2, 0.16, 0.09), (size,) * ndim).astype("f4", order="C"),
        "damping": sum(np.meshgrid(*[edge] * ndim, indexing="ij", sparse=True)).astype("f4"),
        "wavelet": ((1 - 2 * phase) * np.exp(-phase)).astype("f4"),
        "source": (size // 2, *middle, 25),
        "receivers": [(row, *middle, 28) for row in range(size)],
    }


def ours_for(problem, wanted):
    mesh, placements = om.decompose(problem["speed"].shape, CORES, halo=4)
    speed, damping = (om.distribute_tensor(problem[name], mesh, placements) for name in ("speed", "damping"))
    line, wavelet = (slice(None), *problem["receivers"][0][1:]), torch.tensor(problem["wavelet"])
    speed.requires_grad_(wanted == "gradient")

    def step(fields, amplitude):
        new = wave(*fields, speed, damping)
        new[problem["source"]] += amplitude
        return (new, fields[0]), new[line]

    def run():
        _, traces = om.scan(step, (torch.zeros_like(damping), torch.zeros_like(damping)), wavelet)
        if wanted == "traces":
            return traces.to_torch()
        return torch.autograd.grad(traces.square().sum() / 2, speed)[0].to_torch()

    return run


def compare(case, problem, wanted, target, rounds):
    ours = ours_for(problem, wanted)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/problem.npz", **problem)
        with peer("devito_shot.py", folder, wanted) as theirs:
            expected = torch.tensor(np.load(f"{folder}/result.npy"))
            if not (error := float((ours() - expected).abs().max() / expected.abs().max())) < 1e-3:
                raise SystemExit(f"{case}: the {wanted} differ by {error:.1e} of the largest value.")
            seconds = medians({"ours": ours, "theirs": theirs}, rounds=rounds, warmup=1)
    report(f"{case} on {CORES} cores", "Devito", seconds["ours"], seconds["theirs"], target)
    if wanted == "gradient":
        with om.profile() as profile:
            ours()
        share = (
            sum(w.peak_memory_bytes for w in profile.workers)
            / problem["speed"].nbytes
            / len(problem["wavelet"])
        )
        bound(f"{case}: fields held, over one for each step", f"{share:.2f}×", "0.25×", share <= 0.25)
    om.shutdown()


def main():
    if not devito_python():
        return not_run("seismic shots against Devito", "it is not installed")
    compare("shot, 500², 600 steps", problem_of(500, 2, 600), "traces", 1, rounds=15)
    compare("shot, 200³, 120 steps", problem_of(200, 3, 120), "traces", 1.2, rounds=3)
    compare("the 500² shot's gradient", problem_of(500, 2, 600), "gradient", 0.5, rounds=5)


if __name__ == "__main__":
    main()
