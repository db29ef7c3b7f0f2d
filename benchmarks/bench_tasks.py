"""`map_tasks` on tasks of very uneven length, all dealt to one worker, against the ideal time."""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from harness import medians, report

import onemesh as om


def compute(seconds):
    """Holds the interpreter's lock, which makes it as hard as it can be to answer a thief."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return seconds


def wait(seconds):
    time.sleep(seconds)
    return seconds


def measure(case, task, workers, count):
    lengths = np.random.default_rng(0).lognormal(0, 1.5, count).clip(max=40)
    lengths = (lengths * 1.5 * workers / lengths.sum()).tolist()
    mesh = om.init_device_mesh("cpu", (workers,))

    def checked(results):
        assert list(results) == lengths

    with ProcessPoolExecutor(workers) as pool:
        ours = {"onemesh": lambda: checked(om.map_tasks(task, lengths, mesh, start_on=0))}
        times = medians(ours | {"pool": lambda: checked(pool.map(task, lengths))}, rounds=5)
    case = f"{count} uneven {case}, dealt to one of {workers} workers"
    report(case, "the ideal", times["onemesh"], max(sum(lengths) / workers, *lengths), 1 / 1.15)
    report(case, "ProcessPoolExecutor", times["onemesh"], times["pool"], None)


if __name__ == "__main__":
    measure("computations", compute, 2, 300)
    measure("waits", wait, 8, 1000)
