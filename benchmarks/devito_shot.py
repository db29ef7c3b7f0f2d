"""The shot of `bench_seismic.py` in Devito: `devito_shot.py FOLDER traces|gradient`.

It saves its first result, and then runs again for each line that it reads. The adjoint is written by hand, and the
forward pass stores every step for it.
"""

import os
import sys

import numpy as np

os.environ.update(DEVITO_LANGUAGE="openmp", DEVITO_LOGGING="ERROR")

import devito

folder, wanted = sys.argv[1:]
problem = np.load(f"{folder}/problem.npz")
shape, steps, threads = problem["speed"].shape, len(problem["wavelet"]), int(os.environ["OMP_NUM_THREADS"])
grid = devito.Grid(shape=shape, extent=tuple(size - 1 for size in shape))
c, d, gradient = (devito.Function(name=name, grid=grid, space_order=8) for name in "cdg")
c.data[:], d.data[:] = problem["speed"], problem["damping"]
options = {"grid": grid, "time_order": 2, "space_order": 8}
u = devito.TimeFunction(name="u", save=steps + 2 if wanted == "gradient" else None, **options)
source = devito.SparseTimeFunction(name="source", grid=grid, npoint=1, nt=steps + 2)
source.coordinates.data[0], source.data[1:-1, 0] = problem["source"], problem["wavelet"]
receivers = devito.SparseTimeFunction(name="receivers", grid=grid, npoint=shape[0], nt=steps + 2)
receivers.coordinates.data[:] = problem["receivers"]

update = devito.Eq(u.forward, (2 * u - (1 - d) * u.backward + c * u.laplace) / (1 + d))
points = [source.inject(u.forward, expr=source), receivers.interpolate(u.forward)]
forward = devito.Operator([update, *points], subs=grid.spacing_map)
if wanted == "gradient":
    v = devito.TimeFunction(name="v", **options)  # the adjoint field, times c / (1 + d)
    update = devito.Eq(v.backward, (2 * v - (1 - d) * v.forward + c * v.laplace) / (1 + d))
    points = [receivers.inject(v.backward, expr=receivers * c / (1 + d))]
    adjoint = devito.Operator(
        [update, *points, devito.Inc(gradient, v.backward / c * u.laplace)], subs=grid.spacing_map
    )


def run():
    if wanted == "traces":
        u.data[:] = 0
    forward.apply(time_m=1, time_M=steps, nthreads=threads)
    if wanted == "traces":
        return receivers.data[1:-1]
    gradient.data[:] = v.data[:] = 0
    adjoint.apply(time_m=1, time_M=steps, nthreads=threads)
    return gradient.data


np.save(f"{folder}/result.npy", run())
print(flush=True)
for _ in sys.stdin:
    run()
    print(flush=True)
