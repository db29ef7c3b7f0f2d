"""The controller's time with 1,024 workers on 128 hosts, against 2 workers on one host. The workers are simulated.

The controller and the 128 relays are real, and talk through TLS on loopback. The workers are `stand_ins.py`, which
compute nothing. Each job has a controller of its own, and the two take turns on a core that the
simulated hosts keep off. It counts the processor time of the
controller's whole process, with all of its threads, until every worker has been sent the ops and has answered.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import stand_ins
import torch
from harness import bound, report

import onemesh as om
from onemesh.runtime.controller.api import current_pool

# Each timing ends with one wait for all workers, which costs as much as a fetch. It must be small beside the ops.
ROUNDS, REPEATS, SHAPES, FETCHES = 5, 4000, 400, 10
ROWS = 4096
CORES = sorted(os.sched_getaffinity(0))
PLACEMENTS = {"sharded": [om.Shard(0)], "replicated": [om.Replicate()]}
# Of a matrix `x` in those placements, a replicated square `w`, and a `y` that is split by columns.
OPS = {
    "add": lambda x, w, y: x + x,
    "matmul": lambda x, w, y: x @ w,
    "sum": lambda x, w, y: x.sum(0),
    "view": lambda x, w, y: x.view(ROWS, 2, -1),
    "add that needs a move": lambda x, w, y: x + y,
}
_widths = itertools.count(2048, 2)  # each is new to the controller
_fetches = itertools.count(1)


def everyone():
    return om.init_device_mesh("cpu", (len(om.workers()),))


def operands(mesh, placements):
    width = next(_widths)
    return (
        om.ones(ROWS, width, device_mesh=mesh, placements=PLACEMENTS[placements]),
        om.ones(width, width, device_mesh=mesh),
        om.ones(ROWS, width, device_mesh=mesh, placements=[om.Shard(1)]),
    )


def seconds_each(call, cases):
    om.synchronize()
    start = time.process_time()
    for case in cases:
        call(*case)
    om.synchronize()
    return (time.process_time() - start) / len(cases)


def repeated(op, placements):
    tensors = operands(everyone(), placements)
    OPS[op](*tensors)
    return seconds_each(OPS[op], [tensors] * REPEATS)


def first_run(op, placements):
    mesh = everyone()
    return seconds_each(OPS[op], [operands(mesh, placements) for _ in range(SHAPES)])


def seconds_to_fetch(read, cases):
    """`cases` has pairs of a tensor and its right value."""
    values = []
    seconds = seconds_each(lambda tensor, _: values.append(read(tensor)), cases)
    if not all(expected.equal(torch.as_tensor(value)) for value, (_, expected) in zip(values, cases)):
        raise SystemExit("a fetch gave a wrong value")
    return seconds


def fetched_number():
    return seconds_to_fetch(
        om.Tensor.item, [(om.zeros((), device_mesh=everyone()), torch.zeros(()))] * FETCHES
    )


def fetched_pieces(new_shapes):
    mesh, cases = everyone(), []
    expected = torch.tensor(mesh.workers, dtype=torch.float32).repeat_interleave(stand_ins.PIECE)
    for _ in range(FETCHES):
        # A stand-in's piece has a fixed size, so only dimensions of length 1 can make its shape new.
        ones = divmod(next(_fetches), 8) if new_shapes else (0, 0)
        shape = (*[1] * ones[0], len(expected), *[1] * ones[1])
        tensor = om.ones(shape, device_mesh=mesh, placements=[om.Shard(ones[0])])
        cases.append((tensor, expected.view(shape)))
    return seconds_to_fetch(om.Tensor.to_torch, cases)


def idle():
    start = time.process_time()
    time.sleep(1)
    return time.process_time() - start


def start(address, count):
    os.sched_setaffinity(0, CORES[:1])
    torch.set_num_threads(1)  # Idle threads of torch's would spin, and be counted.
    om.init(listen=address, num_workers=count, join_timeout=300)
    om.zeros((), device_mesh=everyone()).item()


def has_tree():
    return current_pool().tree.formed


@contextlib.contextmanager
def job(hosts, per_host):
    """Gives a function that runs another in the job's controller."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, stand_ins.__file__, address, str(hosts), str(per_host)]
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as controller,
        subprocess.Popen(command) as workers,
    ):
        try:
            os.sched_setaffinity(workers.pid, CORES[1:] or CORES)
            controller.submit(start, address, hosts * per_host).result()
            yield lambda *call: controller.submit(*call).result()
            controller.submit(om.shutdown).result()
        finally:
            workers.kill()


def in_turns(jobs, *call):
    rounds = [[run(*call) for run in jobs] for _ in range(1 + ROUNDS)]
    return [statistics.median(column[1:]) for column in zip(*rounds)]


def main():
    os.environ["ONEMESH_TOKEN"] = secrets.token_hex(32)
    label = "1,024 simulated workers"
    with job(128, 8) as many, job(1, 2) as few:
        measure = functools.partial(in_turns, (many, few))
        for case, name in ((repeated, "repeated"), (first_run, "first")):
            for op, placements in itertools.product(OPS, PLACEMENTS):
                seconds = measure(case, op, placements)
                report(f"{name} {op}, {placements}, {label}", "2 simulated workers", *seconds, 0.5)
        for name, *call in (
            ("a scalar", fetched_number),
            ("a piece from each worker", fetched_pieces, False),
            ("a piece from each worker, in a new shape", fetched_pieces, True),
        ):
            ours, theirs = measure(*call)
            value = f"{ours * 1e3:.2f} ms ({theirs * 1e3:.2f} ms with 2)"
            bound(f"fetch of {name}, {label}", value, "10 ms", ours <= 0.01)
        share = statistics.median(many(idle) for _ in range(ROUNDS))
        bound(f"heartbeats, {label}", f"{share:.2%} of a core", "1%", share <= 0.01)
        if not many(has_tree):
            raise SystemExit("the relays formed no tree")


if __name__ == "__main__":
    main()
