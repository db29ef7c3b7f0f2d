"""How groups are made, fail and end."""

import os
import signal
import threading
import time
from itertools import combinations
from pathlib import Path

import pytest
import torch

from onemesh.comm.failure import CommError
from tests.comm.cases import CHECKS
from tests.ranks import Ranks

ALGORITHMS = ("naive", "ring", "tree", "halving_doubling", "direct", "hierarchical")


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:onemesh")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_schedule_runs_on_shared_memory(ranks, algorithm):
    def body(endpoint):
        results = []
        for size in range(max(2, endpoint.worker_id + 1), 6):
            comm = endpoint.group(tuple(range(size)), tag=algorithm)
            comm.algorithm = algorithm
            results = [check(comm, count) for check in CHECKS.values() for count in (3, 70_001)]
        return results

    first, *others = ranks.run(body)
    assert all(bits == first for bits in others)


def test_a_group_needs_only_the_members_that_take_part(ranks):
    def body(endpoint):
        comm, x = endpoint.group((0, 1, 2), tag="without 0"), torch.full((3,), endpoint.worker_id)
        comm.send(x, 2) if comm.rank == 1 else comm.recv(x, 1)
        return x.tolist()

    assert ranks.run(body, on=(1, 2)) == [[1, 1, 1]] * 2


def test_abort_reaches_members_that_wait_and_that_come_later(ranks):
    def wait(endpoint):
        comm = endpoint.group((0, 1, 2), tag="abort")
        for call in (comm.barrier, lambda: comm.all_reduce(torch.ones(3), async_op=True).wait()):
            with pytest.raises(CommError, match="aborted by worker 2"):
                call()

    ranks.start(wait, on=(1,))
    ranks.run(lambda endpoint: endpoint.group((0, 1, 2), tag="abort").abort(), on=(2,))
    ranks.results(on=(1,))
    ranks.run(wait, on=(0,))

    def anew(endpoint):
        dropped = endpoint.group((0, 1, 2), tag="abort")
        endpoint.drop(dropped)
        with pytest.raises(CommError, match="closed"):
            dropped.all_reduce(torch.ones(3))
        endpoint.group((0, 1, 2), tag="abort").barrier()

    ranks.run(anew, on=(0, 1, 2))


def test_an_interrupted_wait_aborts_its_group(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1), tag="interrupt")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            comm.barrier()

    def later(endpoint):
        with pytest.raises(CommError, match="aborted by worker 0"):
            endpoint.group((0, 1), tag="interrupt").all_reduce(torch.ones(1))

    ranks.run(body, on=(0,))
    ranks.run(later, on=(1,))


def test_waiting_uses_no_cpu(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1), tag="idle")
        comm.barrier()
        before = time.process_time()
        time.sleep(0.3 if comm.rank else 0)
        work = comm.barrier(async_op=True)
        time.sleep(0.3 if comm.rank else 0)
        comm.barrier()
        work.wait()
        return time.process_time() - before

    assert max(ranks.run(body, on=(0, 1))) < 0.1


def test_many_groups_leave_nothing_once_dropped(ranks):
    def body(endpoint):
        def held():
            return mappings(), len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

        everyone = endpoint.group(tuple(range(5)))
        endpoint.drop(endpoint.group((endpoint.worker_id,)))  # all closed groups share one mapping
        everyone.barrier()
        before = held()
        subsets = [s for n in (2, 3, 4) for s in combinations(range(5), n) if endpoint.worker_id in s]
        comms = [endpoint.group(subset, tag="many") for subset in subsets]
        xs = [torch.ones(50_000) for _ in comms]
        for work in [comm.all_reduce(x, async_op=True) for comm, x in zip(comms, xs)]:
            work.wait()
        assert [x.unique().item() for x in xs] == list(map(len, subsets))
        while comms:
            endpoint.drop(comms.pop())
        everyone.barrier()
        assert all(now <= then for now, then in zip(held(), before)), (held(), before)

    ranks.run(body)


def test_local_workers_open_no_tcp_port_and_no_file(ranks):
    def body(endpoint):
        endpoint.group((0, 1)).all_reduce(torch.ones(100_000))
        links = [os.readlink(fd) for fd in list(Path("/proc/self/fd").iterdir()) if fd.exists()]
        tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
        tcp = {f"socket:[{line.split()[9]}]" for table in tables for line in table.splitlines()[1:]}
        assert not tcp.intersection(links)
        assert mappings() and "/dev/shm/onemesh" not in Path("/proc/self/maps").read_text()

    ranks.run(body, on=(0, 1))


def test_a_lost_worker_releases_waits_even_on_a_group_that_it_was_to_serve():
    def body(endpoint):
        waiting = endpoint.group((1, 2, 0)).all_reduce(torch.ones(9), async_op=True)
        endpoint.group((1, 2)).barrier()
        threading.Timer(0.2, endpoint.mark_lost, [0]).start()
        for wait in (lambda: endpoint.group((0, 1, 2)).barrier(), waiting.wait):
            with pytest.raises(CommError, match="lost worker 0"):
                wait()
        endpoint.group((1, 2)).barrier()

    with Ranks(3) as ranks:
        ranks.signal(0, signal.SIGSTOP)
        ranks.run(body, on=(1, 2))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_cuda_group_without_a_gpu_is_refused(ranks):
    def body(endpoint):
        with pytest.raises(CommError, match="sees no GPU"):
            endpoint.group((0, 1), torch.device("cuda"))

    ranks.run(body, on=(0,))
