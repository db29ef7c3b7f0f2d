import math
from collections import Counter

import pytest

from onemesh.devices.device import Card
from onemesh.runtime.controller.affinity import choose_affinity, thread_counts
from onemesh.runtime.protocol.commands import Cores
from onemesh.topology.machine import Device, Machine


def cores(cpus, kernel="a", quota=math.inf, most=math.inf):
    return Cores(kernel, frozenset(cpus), quota, most)


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ([("a", cores(range(12)))] * 3, [4, 4, 4]),
        ([("a", cores(range(2)))] * 8, [1] * 8),
        ([("a", cores(range(8))), ("b", cores(range(64), "b")), ("b", cores(range(64), "b"))], [8, 32, 32]),
        ([("a", cores(range(4))), ("a", cores(range(4, 10)))], [4, 6]),  # bound by srun
        ([("pod1", cores(range(64), quota=8)), ("pod2", cores(range(64), quota=48))], [8, 32]),
        ([("a", cores(range(64), quota=8))] * 2, [4, 4]),
        ([("a", cores(range(64), most=3))], [3]),
    ],
)
def test_each_worker_gets_its_share_of_its_own_cores(workers, expected):
    hosts, owns = zip(*workers)
    assert list(thread_counts(dict(enumerate(owns)), dict(enumerate(hosts))).values()) == expected


# Two sockets. The links make the ring 0-2-1-3, and each socket's NIC is nearer to some of its cores.
MACHINE = Machine(
    tuple(Device(f"bus{i}", i // 2, tuple(range(i // 2 * 8, i // 2 * 8 + 8))) for i in range(4)),
    (Device("nic0", 0, (0, 1, 2, 3)), Device("nic1", 1, (8, 9, 10, 11))),
    links={(0, 2): 2, (1, 2): 2, (1, 3): 2, (0, 3): 1},
)
CARDS = [Card(f"uuid{i}", f"bus{i}") for i in range(4)]


def seats(views, cpus=range(16), machine=MACHINE):
    taken, result = Counter(), []
    for cards in views:
        result.append(choose_affinity(cards, machine, frozenset(cpus), taken))
        taken[result[-1].uuid] += 1
    return [(seat.gpu, seat.uuid[-1], sorted(seat.cpus)) for seat in result]


def test_neighbouring_workers_get_linked_cards_and_the_cores_near_card_and_nic():
    low, high = [0, 1, 2, 3], [8, 9, 10, 11]
    assert seats([CARDS] * 5) == [(0, "0", low), (2, "2", high), (1, "1", low), (3, "3", high), (0, "0", low)]


def test_workers_that_each_see_other_cards_do_not_share():
    assert [seat[:2] for seat in seats([CARDS[3:], CARDS[:1], CARDS[::-1]])] == [(0, "3"), (0, "0"), (1, "2")]


def test_a_worker_stays_on_the_cores_that_it_was_given():
    assert seats([CARDS], cpus=[12, 13]) == [(0, "0", [12, 13])]
    assert seats([CARDS], cpus=[5], machine=Machine()) == [(0, "0", [5])]
