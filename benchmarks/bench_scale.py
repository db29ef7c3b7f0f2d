"""The controller's time with 1,024 workers on 128 hosts, against 2 workers on one host. The workers are simulated.

The controller and the 128 relays are real, and talk through TLS on loopback. The workers are `stand_ins.py`, which
compute nothing. It counts the processor time of the controller's whole process, with all of its threads.
"""

import itertools
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time

import stand_ins
import torch
from harness import bound, report

import onemesh as om
from onemesh.runtime.controller.api import current_pool

ROUNDS = 5
_widths = itertools.count(2)


def repeated(x):
    y = x
    for _ in range(10_000):
        y = y + x
    om.synchronize()
    return 10_000


def planned(x):
    for width in itertools.islice(_widths, 100):
        x.new_ones(len(x), width) * 2
    om.synchronize()
    return 200


def fetched_number(x):
    number = x.new_zeros(())
    for _ in range(10):
        if number.item() != 0:
            raise SystemExit("a fetch gave a wrong number")
    return 10


def fetched_pieces(x):
    expected = torch.tensor(x.device_mesh.workers, dtype=torch.float32).repeat_interleave(stand_ins.PIECE)
    for _ in range(10):
        if not x.to_torch().equal(expected):
            raise SystemExit("a fetch gave a wrong tensor")
    return 10


def idle(x):
    time.sleep(1)
    return 1


def seconds_each(case, x):
    om.synchronize()
    start = time.process_time()
    count = case(x)
    return (time.process_time() - start) / count


def measure(hosts, per_host):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with subprocess.Popen(
        [sys.executable, stand_ins.__file__, address, str(hosts), str(per_host)]
    ) as workers:
        try:
            om.init(listen=address, num_workers=hosts * per_host, join_timeout=300)
            mesh = om.init_device_mesh("cpu", (hosts * per_host,))
            x = om.ones(mesh.size * stand_ins.PIECE, device_mesh=mesh, placements=[om.Shard(0)])
            seconds = {
                case: statistics.median([seconds_each(case, x) for _ in range(1 + ROUNDS)][1:])
                for case in (idle, repeated, planned, fetched_number, fetched_pieces)
            }
            if hosts > 1 and not current_pool().tree.formed:
                raise SystemExit("the relays formed no tree")
            return seconds
        finally:
            om.shutdown()
            workers.kill()


def main():
    os.environ["ONEMESH_TOKEN"] = secrets.token_hex(32)
    torch.set_num_threads(1)  # Idle threads of torch's would spin, and be counted.
    few, many = measure(1, 2), measure(128, 8)
    label = "1,024 simulated workers"
    for case, name in ((repeated, "a repeated op"), (planned, "an op's first run")):
        report(f"controller time for {name}, {label}", "2 simulated workers", many[case], few[case], 0.5)
    for case, name in ((fetched_number, "a scalar"), (fetched_pieces, "a tensor split over all workers")):
        value = f"{many[case] * 1e3:.2f} ms ({few[case] * 1e3:.2f} ms with 2)"
        bound(f"controller time for a fetch of {name}, {label}", value, "10 ms", many[case] <= 0.01)
    bound(f"controller time for heartbeats, {label}", f"{many[idle]:.2%} of a core", "1%", many[idle] <= 0.01)


if __name__ == "__main__":
    main()
