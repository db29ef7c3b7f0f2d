"""The Devito side of bench_stencil.py, in a process of its own so that each side has its own OpenMP.

    python devito_stencil.py CASE STEPS FOLDER

It reads the fields from FOLDER, writes the result there, and then takes STEPS steps for each line of input.
"""

import sys
from pathlib import Path

import numpy as np
from devito import Eq, Function, Grid, Operator, TimeFunction, configuration

case, steps, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
configuration["language"], configuration["log-level"] = "openmp", "ERROR"

start = np.load(folder / "0.npy")
grid = Grid(start.shape, extent=[size - 1 for size in start.shape], dtype=np.float32)
if case == "wave":
    u = TimeFunction(name="u", grid=grid, time_order=2, space_order=8)
    courant_squared = Function(name="c", grid=grid, space_order=0)
    courant_squared.data[:] = np.load(folder / "2.npy")
    u.data[0], u.data[-1] = start, np.load(folder / "1.npy")
    new = 2 * u - u.backward + courant_squared * u.laplace
else:
    u = TimeFunction(name="u", grid=grid, space_order=2)
    u.data[0] = start
    new = u + 0.1 * u.laplace
operator = Operator(Eq(u.forward, new), subs=grid.spacing_map)

# Devito searches for its best block sizes, on a copy of the fields.
tuned = operator.arguments(time_m=0, time_M=steps - 1, autotune=("basic", "preemptive"))
sizes = {name: value for name, value in tuned.items() if "_blk" in name and name.endswith("_size")}
operator.apply(time_m=0, time_M=steps - 1, **sizes)
np.save(folder / "result.npy", u.data[steps % len(u.data)])

print("ready", flush=True)
for _ in sys.stdin:
    operator.apply(time_m=0, time_M=steps - 1, **sizes)
    print("done", flush=True)
