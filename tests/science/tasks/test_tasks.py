import os
import random
import time

import numpy as np
import pytest
import torch

import onemesh as om


def mesh_of(workers):
    return om.init_device_mesh("cpu", (workers,))


@pytest.mark.parametrize("workers", [1, 3])
def test_results_come_in_order(workers):
    class Local:
        pass

    assert om.map_tasks(abs, [], mesh_of(workers)) == []
    assert om.map_tasks(lambda i: i * i, iter(range(2000)), mesh_of(workers)) == [i * i for i in range(2000)]
    tensor, kind, nothing = om.map_tasks(
        lambda make: make(), [lambda: torch.eye(2), Local, print], mesh_of(workers)
    )
    assert torch.equal(tensor, torch.eye(2)) and isinstance(kind, Local) and nothing is None


def test_idle_workers_steal_and_each_task_runs_once(tmp_path):
    def task(index):
        with open(tmp_path / "log", "a") as log:
            log.write(f"{index}\n")
        # No task ends until every worker has one, which only stealing can bring about.
        (tmp_path / f"pid{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.glob("pid*"))) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.01 * (index % 9 == 0))
        return os.getpid()

    assert len(set(om.map_tasks(task, range(200), mesh_of(4), start_on=2))) == 4
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(200))


def test_a_task_that_raises_is_named_and_stops_the_rest(tmp_path):
    def task(word):
        (tmp_path / word).touch()
        time.sleep(0.02)
        return 1 / (word != "w2")

    with pytest.raises(om.WorkerError, match=r"task 2 \(item 'w2'\) raised ZeroDivisionError"):
        om.map_tasks(task, [f"w{i}" for i in range(3000)], mesh_of(3))
    assert len(list(tmp_path.iterdir())) < 1000
    with pytest.raises(om.WorkerError, match=r"task 0 .* cannot be pickled"):
        om.map_tasks(lambda i: (x for x in [i]), [1], mesh_of(3))
    with pytest.raises(TypeError, match="item 1 cannot be sent"):
        om.map_tasks(str, [0, (x for x in [1])], mesh_of(3))
    assert om.map_tasks(str, [1, 2], mesh_of(3)) == ["1", "2"]


def test_a_row_travels_without_the_rest_of_its_tensor():
    sizes = om.map_tasks(
        lambda pair: pair[1].untyped_storage().nbytes(), enumerate(torch.ones(3, 5)), mesh_of(2)
    )
    assert sizes == [20] * 3


class Job:
    def __init__(self, number):
        self.number = number


def doubled(job):
    return Job(2 * job.number) if isinstance(job, Job) else None


def test_items_and_results_keep_the_users_classes():
    results = om.map_tasks(doubled, [Job(1), Job(2)], mesh_of(2))
    assert [(type(job), job.number) for job in results] == [(Job, 2), (Job, 4)]


def test_random_numbers_differ_by_task_and_follow_the_seed():
    def draws(workers):
        return om.map_tasks(
            lambda _: (random.random(), np.random.rand(), torch.rand(2).sum().item()), "abc", mesh_of(workers)
        )

    first, second = draws(3), draws(3)
    assert len({number for task in first + second for number in task}) == 18
    torch.manual_seed(0)
    assert draws(2) == first
