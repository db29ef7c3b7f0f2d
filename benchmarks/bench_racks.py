"""Collectives on 2 emulated racks of 2 hosts with 400 Mbit uplinks, the ranks given in name order.

It compares a 16 MiB all-reduce with Gloo's, the uplinks' counters and the clock with the simulator, and
finds how much of a call's time hides behind work that runs meanwhile.
"""

import ctypes
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from harness import bound, medians, not_run, report

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests import racks

NBYTES, OVERLAP_NBYTES = 16 << 20, 4 << 20
RACK_ORDER = (0, 2, 1, 3)
ROUNDS = 5


def all_reduces(rank):
    """Seconds of each contender, from a barrier until the last rank has its sum."""
    import torch
    import torch.distributed as dist

    def gloo(name, place):
        return dist.ProcessGroupGloo(dist.PrefixStore(name, dist.group.WORLD.get_group_store()), place, 4)

    by_name, by_rack = gloo("names", rank), gloo("racks", RACK_ORDER.index(rank))
    calls = {
        "onemesh": dist.all_reduce,
        "Gloo in name order": lambda x: by_name.allreduce(x).wait(),
        "Gloo in rack order": lambda x: by_rack.allreduce(x).wait(),
    }
    pattern = torch.arange(NBYTES // 4).remainder_(1009).float()
    buffers = {name: torch.mul(pattern, rank + 1) for name in calls}

    def run(name):
        calls[name](buffers[name])
        dist.barrier()

    dist.barrier()
    seconds = medians({name: partial(run, name) for name in calls}, ROUNDS)
    for name, buffer in buffers.items():
        if not torch.equal(buffer, pattern * (10 * 4**ROUNDS)):
            raise SystemExit(f"{name} gave a wrong sum")
    return seconds


def overlaps(rank):
    """For each call and kind of work: the seconds of the call alone, and of the wait left after the work."""
    import torch
    import torch.distributed as dist

    x, y, matrix = torch.zeros(OVERLAP_NBYTES // 4), torch.zeros(OVERLAP_NBYTES // 8), torch.ones(256, 256)
    shift = [dist.P2POp(dist.isend, x[: len(y)], (rank + 1) % 4), dist.P2POp(dist.irecv, y, (rank - 1) % 4)]
    starts = {
        "all-reduce": lambda: [dist.all_reduce(x, async_op=True)],
        "exchange": lambda: dist.batch_isend_irecv(shift),
    }
    units = {
        "matrix products": lambda: matrix @ matrix,
        "Python": lambda: sum(range(20_000)),
        "a call that keeps the GIL": partial(ctypes.PyDLL(None).usleep, 20_000),
    }

    def left(start, unit=None, seconds=0.0):
        dist.barrier()
        began, works = time.perf_counter(), start()
        while time.perf_counter() - began < seconds:
            unit()
        worked = time.perf_counter()
        for work in works:
            work.wait()
        slowest = torch.tensor(time.perf_counter() - (worked if unit else began))
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    found = []
    for call, start in starts.items():
        alone = statistics.median(left(start) for _ in range(ROUNDS))
        for kind, unit in units.items():
            waits = [left(start, unit, alone) for _ in range(ROUNDS)]
            found.append((f"{call} behind {kind}", alone, statistics.median(waits)))
    return found


def rank_main():
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("onemesh")
    rank = dist.get_rank()

    def tell(value):
        """Rank 0 reports, and all stay quiet until the counters have been read."""
        dist.barrier()
        if rank == 0:
            print(json.dumps(value), flush=True)
            sys.stdin.readline()
        dist.barrier()

    tell(None)
    dist.all_reduce(torch.zeros(NBYTES // 4))
    tell(None)
    tell(all_reduces(rank))
    tell(overlaps(rank))
    dist.destroy_process_group()


def agreement(case, measured, simulated, unit, allowed):
    error = abs(simulated / measured - 1)
    figures = f"{case}: measured {measured:.4g} {unit}, simulated {simulated:.4g} {unit}"
    bound(figures, f"{error:.1%} apart", f"{allowed:.0%}", error <= allowed)


def simulated(cluster, calibration_file=None):
    from onemesh.collectives.calibration.file import load_calibration
    from onemesh.collectives.choice import choose
    from onemesh.collectives.cost.simulator import simulate
    from onemesh.collectives.schedules.group import locate
    from onemesh.topology.readers import read_topology

    topology = read_topology([str(cluster.topology)])
    calibration = calibration_file and load_calibration(str(calibration_file))
    schedule = choose("all_reduce", cluster.hosts, NBYTES, topology=topology)  # the one that ran
    return simulate(schedule, locate(cluster.hosts, topology), NBYTES, calibration and calibration.costs)


def finish(ranks):
    if any(process.wait() for process in ranks):
        sys.exit("A rank failed.")


def compare(cluster, environment):
    """Returns the seconds of our all-reduce."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = cluster.launch([sys.executable, __file__, "rank"], environment, **pipes)

    def hear():
        value = json.loads(ranks[0].stdout.readline() or sys.exit("Rank 0 failed."))
        counters = cluster.uplink_bytes()
        print(file=ranks[0].stdin, flush=True)
        return value, counters

    before, after = hear()[1], hear()[1]
    for rack, (out, _) in simulated(cluster).uplinks.items():
        agreement(f"bytes out of {rack}", (after[rack][0] - before[rack][0]) / 2**20, out / 2**20, "MiB", 0.1)
    seconds = hear()[0]
    for peer, target in (("Gloo in name order", 2.5), ("Gloo in rack order", 1.3)):
        report(
            "all-reduce 16 MiB, 2 emulated racks of 2 hosts", peer, seconds["onemesh"], seconds[peer], target
        )
    for case, alone, wait in hear()[0]:
        hidden = 1 - wait / alone
        bound(case, f"{hidden:.0%} hidden", "80%", hidden >= 0.8)
    finish(ranks)
    return seconds["onemesh"]


def main():
    if reason := racks.unavailable():
        not_run("emulated racks", reason)
        return
    with racks.Racks(2, 2, "400mbit") as cluster:
        environment = {"ONEMESH_TOPOLOGY": cluster.topology, "GLOO_SOCKET_IFNAME": "eth0"}
        seconds = compare(cluster, environment)
        file = cluster.directory / "calibration.json"
        calibrate = [sys.executable, "-m", "onemesh", "calibrate", "-o", file]
        finish(cluster.launch(calibrate, environment, port=29501, stdout=subprocess.DEVNULL))
        agreement("all-reduce 16 MiB after calibrate", seconds, simulated(cluster, file).seconds, "s", 0.2)


if __name__ == "__main__":
    rank_main() if sys.argv[1:] == ["rank"] else main()
