"""What one op costs the controller, on 1 to 16 local workers.

It counts the processor time of the controller's whole process, the threads that send and receive included.
So the figures hold also where the workers outnumber the cores.
"""

import itertools
import statistics
import time

from harness import report

import onemesh as om

WORKERS = (1, 2, 4, 8, 16)
ROUNDS = 5
_widths = itertools.count(2)


def repeated(x):
    y = x
    for _ in range(4000):
        y = y + x
    return 4000, y, 4001


def reduced(x):
    for _ in range(100):
        x = x / x.mean()
    return 200, x, 1


def planned(x):
    for width in itertools.islice(_widths, 30):
        y = x.new_ones(len(x), width) * 2
    return 60, y, 2


def fetched(x):
    for _ in range(50):
        x.to_torch()
    return 50, x, 1


CASES = {
    "a repeated op": repeated,
    "an op in a chain of reductions": reduced,
    "an op's first run": planned,
    "a fetch": fetched,
}


def seconds_each(case, x):
    start = time.process_time()
    count, result, expected = case(x)
    om.synchronize()
    seconds = time.process_time() - start
    if not result.to_torch().eq(expected).all():
        raise SystemExit(f"{case.__name__} gave a wrong result")
    return seconds / count


def main():
    meshes = {size: om.init_device_mesh("cpu", (size,)) for size in WORKERS}
    tensors = {
        size: om.ones(64, 1, device_mesh=mesh, placements=[om.Shard(0)]) for size, mesh in meshes.items()
    }
    for name, case in CASES.items():
        rounds = [[seconds_each(case, x) for x in tensors.values()] for _ in range(1 + ROUNDS)]
        seconds = [statistics.median(column[1:]) for column in zip(*rounds)]
        for size, cost in zip(WORKERS[1:], seconds[1:]):
            report(f"controller time for {name}, {size} workers", "1 worker", cost, seconds[0], None)
        slope = statistics.linear_regression(WORKERS, seconds).slope
        print(f"{name}: {seconds[0] * 1e6:.1f} µs, and {slope * 1e6:.2f} µs for each further worker")


if __name__ == "__main__":
    main()
