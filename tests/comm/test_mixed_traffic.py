"""Seeded programs of calls of every kind, some waited for late, with each rank at its own pace."""

import random
import time

import pytest
import torch

from tests.comm.cases import reduced, same, values
from tests.ranks import Ranks

SIZE = 4


def play(endpoint, seed, calls=150):
    shared, own = random.Random(seed), random.Random(seed * SIZE + endpoint.worker_id)
    comms = [endpoint.group(tuple(range(SIZE)), checked=checked) for checked in (False, True)]
    pending = []
    for _ in range(calls):
        comm, count = shared.choice(comms), shared.choice((0, 1, 13, 5000, 5001, 90_001))
        comm.algorithm = shared.choice((None, None, "ring", "tree", "halving_doubling", "hierarchical"))
        kind, other, x = shared.randrange(3), shared.randrange(SIZE), values(comm, comm.rank, count)
        if kind == 0:
            work, expected = comm.all_reduce(x, async_op=True), reduced(comm, count)
        elif kind == 1:
            work, expected = comm.broadcast(x, other, async_op=True), values(comm, other, count)
        else:
            source, sent, x = (comm.rank - other) % SIZE, x, torch.empty(count)
            work = comm.exchange([((comm.rank + other) % SIZE, sent)], [(source, x)], async_op=True)
            expected = values(comm, source, count)
        pending.append((work, x, expected))
        while pending and own.random() < 0.4:
            finish(own, *pending.pop(own.randrange(len(pending))))
    for entry in pending:
        finish(own, *entry)


def finish(own, work, actual, expected):
    # Polling drives nothing, so a wake-up that the progress thread misses shows as a hang.
    if own.random() < 0.5:
        while not work.done():
            time.sleep(0.0002)
    work.wait()
    same(actual, expected)


@pytest.mark.parametrize("hosts", ["aaaa", "abab", "abcd"])
def test_every_result_is_right(hosts):
    with Ranks(SIZE, [{"ONEMESH_HOST": host} for host in hosts], bind="127.0.0.1") as ranks:
        ranks.run(play, 0)
