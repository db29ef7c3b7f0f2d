"""Stencils against Devito on this host's cores, and against torch.compile and JAX on a GPU if there is one.

Devito pins NumPy, so it may live in another environment: DEVITO_PYTHON names that one's interpreter.
"""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from harness import bound, medians, not_run, report

import onemesh as om

STEPS = 64
CORES = len(os.sched_getaffinity(0))
WEIGHTS = [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]


def heat2d(u):
    return u[0, 0] + 0.1 * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0])


def ring(u, r):
    return u[r, 0, 0] + u[-r, 0, 0] + u[0, r, 0] + u[0, -r, 0] + u[0, 0, r] + u[0, 0, -r]


def heat3d(u):
    return u[0, 0, 0] + 0.1 * (ring(u, 1) - 6 * u[0, 0, 0])


def wave(u, previous, courant_squared):
    laplacian = 3 * WEIGHTS[0] * u[0, 0, 0] + sum(WEIGHTS[r] * ring(u, r) for r in range(1, 5))
    return 2 * u[0, 0, 0] - previous[0, 0, 0] + courant_squared[0, 0, 0] * laplacian, u[0, 0, 0]


def fields_for(function, shape):
    u = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return [u, u, 0.05 + 0.1 * u.flip(0)] if function is wave else [u]


class Ours:
    def __init__(self, function, fields, workers, device_type):
        mesh, placements = om.decompose(fields[0].shape, workers, device_type)
        self.empty = memory("VmRSS")
        self.stencil = om.stencil(function)
        self.fields = [om.distribute_tensor(field, mesh, placements) for field in fields]
        om.synchronize()

    def __call__(self):
        result = self.stencil.iterate(*self.fields, steps=STEPS)
        om.synchronize()
        return result[0] if isinstance(result, tuple) else result


def memory(kind):
    """The workers' resident bytes: "VmRSS" now, or "VmHWM" at their peak."""
    reports = (Path(f"/proc/{worker.pid}/status").read_text() for worker in om.workers())
    return sum(int(text.partition(f"{kind}:")[2].split()[0]) << 10 for text in reports)


def check(ours, theirs):
    # The peers reorder and fuse the arithmetic, so the last bits differ.
    error = float((ours - torch.as_tensor(theirs)).abs_().max())
    if not error < 1e-3:
        raise SystemExit(f"The values differ by up to {error}.")


def devito_python():
    return os.environ.get("DEVITO_PYTHON") or (sys.executable if importlib.util.find_spec("devito") else None)


@contextlib.contextmanager
def peer(script, *arguments):
    """Once a script of Devito's has run, gives a function that has it run again."""
    command = [devito_python(), Path(__file__).with_name(script), *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": str(CORES)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def answer():
            if not process.stdout.readline():
                raise SystemExit("Devito failed.")

        def run():
            print(file=process.stdin, flush=True)
            answer()

        answer()
        yield run


@contextlib.contextmanager
def devito(name, fields):
    """Gives a function that takes the steps, and the result of the first time."""
    with tempfile.TemporaryDirectory() as folder:
        for index, field in enumerate(fields):
            np.save(f"{folder}/{index}.npy", field.numpy())
        with peer("devito_stencil.py", name, str(STEPS), folder) as run:
            yield run, np.load(f"{folder}/result.npy")


def on_cpu(case, function, shape, target):
    fields = fields_for(function, shape)
    ours = Ours(function, fields, CORES, "cpu")
    start = time.perf_counter()
    result = ours()
    first = time.perf_counter() - start
    peak = (memory("VmHWM") - ours.empty) / sum(field.nbytes for field in fields)
    result = result.to_torch()
    with devito(function.__name__, fields) as (theirs, expected):
        check(result, expected)
        seconds = medians({"ours": ours, "theirs": theirs}, rounds=3, warmup=0)
    report(f"{case}, {STEPS} steps on {CORES} cores", "Devito", seconds["ours"], seconds["theirs"], target)
    bound(f"{case}: peak memory over the fields' size", f"{peak:.2f}×", "2.5×", peak <= 2.5)
    extra = max(first - seconds["ours"], 0)
    bound(f"{case}: the first call's extra time, to compile", f"{extra:.2f} s", "3 s", extra <= 3)
    om.shutdown()


class Padded:
    """An array with a border of one zero, indexed by offset."""

    def __init__(self, array):
        self.array = array

    def __getitem__(self, offset):
        return self.array[tuple(slice(1 + by, size - 1 + by) for by, size in zip(offset, self.array.shape))]


def with_torch_compile(function, start, device):
    step = torch.compile(lambda u: function(Padded(F.pad(u, (1, 1) * u.ndim))), dynamic=False)
    start = start.to(device)

    def run():
        u = functools.reduce(lambda u, _: step(u), range(STEPS), start)
        getattr(torch, device).synchronize()
        return u

    return run, run().cpu()


def with_jax(function, start):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    def step(_, u):
        return function(Padded(jax.numpy.pad(u, 1)))

    # Two steps a turn, or each one would be copied back into the loop's buffer.
    steps = jax.jit(lambda u: jax.lax.fori_loop(0, STEPS, step, u, unroll=2))
    start = jax.device_put(start.numpy())
    return lambda: steps(start).block_until_ready(), np.array(steps(start))


def on_gpu(case, function, shape, target, device="cuda"):
    fields = fields_for(function, shape)
    ours, peers = Ours(function, fields, 1, device), {}
    peers["torch.compile"] = with_torch_compile(function, fields[0], device)
    if importlib.util.find_spec("jax"):
        peers["JAX"] = with_jax(function, fields[0])
    else:
        not_run(f"{case} against JAX", "it is not installed")
    result = ours().to_torch()
    for _, expected in peers.values():
        check(result, expected)
    seconds = medians({"ours": ours} | {name: run for name, (run, _) in peers.items()}, rounds=7)
    fastest = min(peers, key=seconds.get)
    report(f"{case}, {STEPS} steps on a GPU", fastest, seconds["ours"], seconds[fastest], target)
    om.shutdown()


def main():
    with tempfile.TemporaryDirectory() as os.environ["ONEMESH_CACHE_DIR"]:
        if devito_python():
            on_cpu("5-point stencil, 8192²", heat2d, (8192,) * 2, 2.0)
            on_cpu("7-point stencil, 400³", heat3d, (400,) * 3, 1.3)
            on_cpu("8th-order wave, 400³", wave, (400,) * 3, 1.3)
        else:
            not_run("Devito", "it is neither installed nor in `DEVITO_PYTHON`")
        if torch.cuda.is_available():
            on_gpu("5-point stencil, 16384²", heat2d, (16384,) * 2, 4.0)
            on_gpu("7-point stencil, 768³", heat3d, (768,) * 3, 2.0)
        else:
            not_run("16384² and 768³ against `torch.compile` and JAX (targets 4× and 2×)", "they need a GPU")


if __name__ == "__main__":
    main()
