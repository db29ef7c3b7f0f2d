"""Groups on several hosts, here all on loopback and told apart by ONEMESH_HOST."""

import os
import socket
import time
from contextlib import suppress

import pytest
import torch

from onemesh.comm.failure import CommError
from tests.comm.cases import CHECKS, progresses_without_the_gil, reduced, same, values
from tests.ranks import Ranks

ALGORITHMS = ("naive", "ring", "tree", "halving_doubling", "direct", "hierarchical")
PLACES = [("a", "1"), ("c", "2"), ("a", "1"), ("b", "1"), ("c", "2")]
EVERYONE = tuple(range(len(PLACES)))


@pytest.fixture
def ranks(_pools):
    if not _pools or _pools[-1].closed:
        environments = [{"ONEMESH_HOST": host, "RACK_ID": rack} for host, rack in PLACES]
        _pools.append(Ranks(len(PLACES), environments, bind="127.0.0.1"))
    return _pools[-1]


@pytest.mark.parametrize("algorithm", [None, *ALGORITHMS])
def test_every_schedule_matches_torch(ranks, algorithm):
    def body(endpoint):
        comm = endpoint.group(EVERYONE, checked=algorithm is None)
        comm.algorithm = algorithm
        return [check(comm, count) for check in CHECKS.values() for count in (0, 3, 150_001)]

    first, *others = ranks.run(body)
    assert all(bits == first for bits in others)


def test_calls_in_flight_on_both_lanes(ranks):
    def body(endpoint):
        comm, count = endpoint.group((0, 1)), 100_000
        xs = [values(comm, comm.rank, count + i) for i in range(3)]
        outs = [torch.empty(count + i) for i in range(2)]
        works = [comm.send(values(comm, comm.rank, len(out)), 1 - comm.rank, async_op=True) for out in outs]
        works += [comm.all_reduce(x, async_op=True) for x in xs]
        works += [comm.recv(out, 1 - comm.rank, async_op=True) for out in outs]
        for work in works[:: 1 - 2 * comm.rank]:
            work.wait()
        for x in xs:
            same(x, reduced(comm, len(x)))
        for out in outs:
            same(out, values(comm, 1 - comm.rank, len(out)))

    ranks.run(body, on=(0, 1))


def test_a_call_progresses_while_its_callers_hold_the_gil(ranks):
    ranks.run(lambda endpoint: progresses_without_the_gil(endpoint.group(EVERYONE, checked=True)))


def test_elements_that_straddle_packets_are_reduced_whole(ranks):
    def body(endpoint):
        comm = endpoint.group((0, 1, 3), tag="odd")
        for comm.algorithm in ("ring", "tree"):
            # Three bytes put all that follows them on a stream out of line, and this is more than it holds.
            for dtype, count in ((torch.int8, 3), (torch.complex128, 700_001)):
                comm.all_reduce(x := values(comm, comm.rank, count, dtype), "product")
                same(x, reduced(comm, count, dtype, "product"))

    ranks.run(body, on=(0, 1, 3))


def test_a_call_that_waits_for_another_host_uses_no_cpu(ranks):
    def body(endpoint):
        comm, x = endpoint.group((0, 1), tag="idle"), torch.ones(1 << 22)  # more than the kernel holds
        comm.barrier()
        work = None if comm.rank else comm.send(x, 1, async_op=True)
        before = time.process_time()
        time.sleep(0.4)
        used = time.process_time() - before
        work.wait() if work else comm.recv(x, 0)
        return used

    assert max(ranks.run(body, on=(0, 1))) < 0.1


def test_a_dropped_group_leaves_no_socket_or_thread(ranks):
    def body(endpoint):
        def held():
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

        endpoint.group(EVERYONE).barrier()
        before, comm = held(), endpoint.group(EVERYONE, tag="brief")
        CHECKS["all_to_all"](comm, 1000)
        CHECKS["exchange"](comm, 1000)
        endpoint.drop(comm)
        deadline = time.monotonic() + 60
        while any(now > then for now, then in zip(held(), before)):
            assert time.monotonic() < deadline, (held(), before)
            time.sleep(0.01)

    ranks.run(body)


def test_ranks_that_disagree_are_named_and_the_group_lives_on(ranks):
    def body(endpoint):
        comm, x = endpoint.group(EVERYONE, checked=True), torch.ones(4)
        with pytest.raises(CommError, match=r"worker 3 called all_reduce\(size 9,"):
            comm.all_reduce(torch.ones(9) if comm.rank == 3 else x)
        comm.all_reduce(x)
        return x.tolist()

    assert ranks.run(body) == [[5] * 4] * 5


@pytest.mark.parametrize("expected", [1, 5000])
def test_a_message_of_the_wrong_size_is_an_error(ranks, expected):
    def body(endpoint):
        comm = endpoint.group((0, 1), tag=expected)
        with pytest.raises(CommError, match="worker 0 sent is not what worker 1 expected"):
            comm.recv(torch.ones(expected), 0) if comm.rank else comm.send(torch.ones(20), 1)
            comm.barrier()

    ranks.run(body, on=(0, 1))


@pytest.mark.parametrize("connected", [False, True])
def test_abort_reaches_every_host_and_spares_other_groups(ranks, connected):
    def body(endpoint):
        comm = endpoint.group(EVERYONE, tag=("abort", connected))
        if connected:
            comm.all_reduce(torch.ones(1000))
        endpoint.group(EVERYONE).barrier()
        if comm.rank == 3:
            comm.abort()
        with pytest.raises(CommError, match="aborted by worker 3"):
            comm.all_reduce(torch.ones(1000))
        endpoint.drop(comm)
        endpoint.group(EVERYONE, tag=("abort", connected)).barrier()

    ranks.run(body)


def test_a_stranger_at_the_mailbox_is_turned_away(ranks):
    (address,) = ranks.run(lambda endpoint: endpoint.address, on=(1,))
    with socket.create_connection(address.mailbox, timeout=60) as stranger:
        stranger.sendall(b"x" * 100)
        with suppress(ConnectionResetError):
            assert stranger.recv(1) == b""
    ranks.run(lambda endpoint: endpoint.group((1, 3)).barrier(), on=(1, 3))


def test_a_killed_peer_is_named_on_every_host(ranks):
    def body(endpoint):
        with pytest.raises(CommError, match="lost worker 3"):
            endpoint.group(EVERYONE).all_reduce(torch.ones(1000))

    ranks.run(lambda endpoint: endpoint.group(EVERYONE).all_reduce(torch.ones(1000)))
    ranks.start(body, on=(0, 1, 2, 4))
    ranks.signal(3)
    ranks.results(on=(0, 1, 2, 4))
    ranks.close()
