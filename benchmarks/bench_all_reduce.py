"""All-reduce on 2 ranks of one host: against Gloo, against MPICH, and the chosen algorithm against the rest.

All contenders take turns in the same two processes, on the same buffer. MPICH's mpiexec starts them,
where the `mpich` and `mpi4py` wheels are installed.
"""

import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from harness import medians, not_run, report

SIZES = {
    "8 B": 8,
    "1 KiB": 1 << 10,
    "64 KiB": 1 << 16,
    "1 MiB": 1 << 20,
    "16 MiB": 1 << 24,
    "128 MiB": 1 << 27,
}
FORCED = ("naive", "ring", "tree", "halving_doubling", "direct", "hierarchical")
BATCH_SECONDS = 0.003


def compare(contenders, buffer, comm):
    """Median seconds of a call of each contender. Short calls are timed in batches."""
    import torch

    def batch(prepare, calls):
        call = prepare()
        for _ in range(calls):
            call()
        comm.barrier()

    def fitting_calls(prepare):
        """As many on both ranks."""
        seconds = torch.tensor(medians({"": partial(batch, prepare, 1)}, rounds=3)[""])
        comm.all_reduce(seconds, "max")
        return max(1, int(BATCH_SECONDS / seconds))

    pattern, calls = torch.arange(len(buffer), dtype=torch.int32).remainder_(1009).float(), {}
    for name, prepare in contenders.items():
        torch.mul(pattern, comm.rank + 1, out=buffer)
        prepare()()
        if not torch.equal(buffer.div_(3), pattern):
            raise SystemExit(f"{name} gave a wrong sum at {buffer.nbytes} bytes")
        buffer.zero_()
        calls[name] = fitting_calls(prepare)
    batches = {name: partial(batch, prepare, calls[name]) for name, prepare in contenders.items()}
    seconds = medians(batches, rounds=15 if buffer.nbytes > 1 << 24 else 61)
    return {name: seconds[name] / calls[name] for name in contenders}


def rank_main(store_file, rank):
    import torch
    import torch.distributed as dist

    from onemesh.comm.backend.rendezvous import meet

    with_mpi = rank is None
    if with_mpi:
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[rank::2] or cores)  # as `onemesh bench` does; it holds for all contenders
    torch.set_num_threads(1)
    store = dist.FileStore(store_file, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    ours = dist.new_group(backend="onemesh")
    endpoint = meet(store, rank, (0, 1))
    comm, talk = endpoint.group((0, 1)), endpoint.group((0, 1), tag="talk")

    def direct_call(buffer, algorithm):
        """The call that `onemesh bench` times."""
        comm.algorithm = algorithm
        return partial(comm.all_reduce, buffer)

    pairs = []
    for label, nbytes in SIZES.items():
        buffer = torch.empty(nbytes // 4)
        contenders = {
            "backend": partial(partial, dist.all_reduce, buffer, group=ours),
            "Gloo": partial(partial, dist.all_reduce, buffer),
            **{name or "chosen": partial(direct_call, buffer, name) for name in (*FORCED, None)},
        }
        if with_mpi:
            contenders["MPICH"] = partial(partial, MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, buffer.numpy())
        seconds = compare(contenders, buffer, talk)
        if rank != 0:
            continue
        case, best = f"all-reduce {label}, 2 ranks", min(FORCED, key=seconds.get)
        target = 10 if nbytes <= 1 << 20 else 3
        report(f"{case}, torch.distributed", "Gloo", seconds["backend"], seconds["Gloo"], target)
        report(case, f"the best forced algorithm ({best})", seconds["chosen"], seconds[best], 1 / 1.15)
        if with_mpi:
            report(case, "MPICH", seconds["chosen"], seconds["MPICH"], 1)
            pairs.append((seconds["chosen"], seconds["MPICH"]))
    if pairs:
        means = map(statistics.geometric_mean, zip(*pairs))
        report("all-reduce, 2 ranks, geometric mean of all sizes", "MPICH", *means, 1.5)
    dist.destroy_process_group()


def main():
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, __file__, f"{directory}/store"]
        if mpiexec and importlib.util.find_spec("mpi4py"):
            commands = [[mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2", *command]]
        else:
            not_run("MPICH", "the `bench` extra is not installed")
            commands = [[*command, str(rank)] for rank in range(2)]
        processes = [subprocess.Popen(command, env=environment) for command in commands]
        sys.exit(max(abs(process.wait()) for process in processes))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        rank_main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else None)
    else:
        main()
