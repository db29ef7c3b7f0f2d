from collections import Counter, defaultdict, deque
from dataclasses import replace

import numpy as np
import pytest

from onemesh.collectives.schedules.algorithms import COLLECTIVES, PIPELINED, variants
from onemesh.collectives.schedules.group import locate
from onemesh.collectives.schedules.schedule import Step
from onemesh.collectives.schedules.verifier import ScheduleError, verify
from onemesh.topology.machine import Device, Machine
from onemesh.topology.model import Topology
from tests.clusters import flat, racked, uneven


def schedules(collective, group, root=0):
    for algorithm in COLLECTIVES[collective]:
        for schedule in variants(collective, algorithm, group, root):
            yield (
                replace(schedule, segments=3 if group.size % 4 == 1 else 1)
                if algorithm in PIPELINED
                else schedule
            )


def textbook(algorithm, group, collective="all_reduce"):
    return next(variants(collective, algorithm, group))


@pytest.mark.parametrize("cluster", [flat, racked, uneven])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_schedule_verifies_on_1_to_33_ranks(collective, cluster):
    for ranks in range(1, 34):
        for schedule in schedules(collective, cluster(ranks), root=ranks * 2 // 3):
            verify(schedule)


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter"])
def test_a_ring_has_a_channel_for_each_nic(collective):
    machine = Machine((Device("gpu"),) * 4, (Device("nic"),) * 2)
    group = locate([f"n{rank // 4}" for rank in range(12)], Topology(machine=machine))
    *_, schedule = variants(collective, "ring", group)
    verify(schedule)
    senders = {rank for rank in range(4) for step in schedule.steps(rank) for t in step.sends if t.peer >= 4}
    assert len(senders) == schedule.channels == 2


def test_an_all_reduce_of_numbers_gives_their_sum_at_any_length():
    group = uneven(7)
    for schedule in schedules("all_reduce", group):
        for length in (1, 5, 101):
            buffers = np.random.default_rng(length).integers(1000, size=(7, length))
            total, at = buffers.sum(0), schedule.offsets(length)
            rounds = [schedule.rounds(rank) for rank in range(7)]
            for when in sorted({when for steps in rounds for when in steps}):
                steps, wire = [steps.get(when, Step((), ())) for steps in rounds], defaultdict(deque)
                for rank, step in enumerate(steps):
                    for t in step.sends:
                        wire[rank, t.peer].append(buffers[rank, at[t.start] : at[t.stop]].copy())
                for rank, step in enumerate(steps):
                    for t in step.receives:
                        part = buffers[rank, at[t.start] : at[t.stop]]
                        part[:] = part * t.reduce + wire[t.peer, rank].popleft()
            assert (buffers == total).all(), schedule.algorithm


def test_a_ring_leaves_each_rack_once():
    group = racked(24)
    ring, rack = textbook("ring", group), group.units[1]
    links = {(rank, t.peer) for rank in range(24) for step in ring.steps(rank) for t in step.sends}
    assert Counter(rack[a] for a, b in links if rack[a] != rack[b]) == {0: 1, 1: 1, 2: 1}


@pytest.mark.parametrize("ranks", [8, 16, 32])
def test_no_rank_is_inside_both_trees(ranks):
    tree = textbook("tree", flat(ranks))
    for rank in range(ranks):
        assert len({t.start for step in tree.steps(rank) for t in step.receives if t.reduce}) == 1
    assert max(stage.end for stage in tree.stages) == 2 * np.log2(ranks)


def test_a_tree_leaves_a_rack_by_one_rank():
    group = racked(24)
    tree, rack = textbook("tree", group), group.units[1]
    sends = [(rank, t) for rank in range(24) for step in tree.steps(rank) for t in step.sends if t.reduce]
    assert Counter(t.start for rank, t in sends if rack[rank] != rack[t.peer]) == {0: 2, 1: 2}


def every_transfer(change):
    def plant(steps):
        return [[Step(*(tuple(map(change, side)) for side in step)) for step in mine] for mine in steps]

    return plant


def sends_first(steps):
    return [[half for s in mine for half in (Step(s.sends, ()), Step((), s.receives))] for mine in steps]


def one_wrong_chunk(steps):
    (receive,), sends = steps[0][0].receives, steps[0][0].sends
    return [[Step(sends, (receive._replace(start=0, stop=1),)), *steps[0][1:]], *steps[1:]]


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (lambda steps: [mine[:-1] for mine in steps], "wrong contributions"),
        (lambda steps: [mine[:1] + mine for mine in steps], "twice"),
        (lambda steps: [steps[0][:-1], *steps[1:]], "deadlock"),
        (sends_first, "deadlock"),
        (one_wrong_chunk, "its peer sends"),
        (every_transfer(lambda t: t._replace(reduce=False)), "wrong contributions"),
        (every_transfer(lambda t: t._replace(reduce=True)), "twice"),
        (every_transfer(lambda t: t._replace(start=0, stop=4)), "in use in the same step"),
        (every_transfer(lambda t: t._replace(stop=9)), "outside the buffer"),
    ],
)
def test_the_verifier_rejects_a_planted_mistake(plant, message):
    ring = textbook("ring", flat(4))
    with pytest.raises(ScheduleError, match=message):
        verify(ring, plant([ring.steps(rank) for rank in range(4)]))


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_the_verifier_misses_no_dropped_message(collective):
    for schedule in schedules(collective, racked(6)):
        steps = [list(schedule.steps(rank)) for rank in range(6)]
        sender = next(rank for rank in range(6) if any(step.sends for step in steps[rank]))
        when, lost = next((when, step.sends[0]) for when, step in enumerate(steps[sender]) if step.sends)
        steps[sender][when] = steps[sender][when]._replace(sends=steps[sender][when].sends[1:])
        theirs = steps[lost.peer]
        when, mate = next(
            (when, t) for when, step in enumerate(theirs) for t in step.receives if t.peer == sender
        )
        theirs[when] = theirs[when]._replace(
            receives=tuple(t for t in theirs[when].receives if t is not mate)
        )
        with pytest.raises(ScheduleError, match=r"wrong contributions|before it has a value"):
            verify(schedule, steps)
