import pickle
import time

import pytest

from onemesh.science.tasks.messages import Messenger
from onemesh.science.tasks.stealing import batch_size, victims, work
from tests.ranks import Ranks


def test_a_batch_pays_for_its_fetch():
    assert batch_size(100, task_seconds=1, task_bytes=100, latency=1e-3) == 50
    assert batch_size(1, task_seconds=1, task_bytes=100, latency=1e-3) == 1
    assert batch_size(100, task_seconds=2**-15, task_bytes=0, latency=1e-3) == 66
    assert batch_size(100, task_seconds=1e-6, task_bytes=0, latency=1e-3) == 0
    assert batch_size(100, task_seconds=1e-2, task_bytes=10**8, latency=1e-3) == 0


def test_the_nearest_are_asked_first():
    assert victims(2, [2, 4, 0, 2, 4, 0], [0] * 6) == [5, 3, 0, 1, 4]
    assert victims(2, [2, 4, 0, 2, 4, 0], [7, 0, 0, 1, 99, 0]) == [5, 0, 3, 4, 1]


@pytest.fixture(scope="module")
def two_hosts():
    with Ranks(2, [{"ONEMESH_HOST": host} for host in "ab"], bind="127.0.0.1") as ranks:
        yield ranks


def test_only_holders_of_the_key_are_heard(two_hosts):
    def run(endpoint, keys):
        comm = endpoint.group((0, 1), tag=keys)
        messenger = Messenger(comm, keys[comm.rank].encode())
        messenger.send(1 - comm.rank, [comm.rank] * 500_000)  # too large to lie in a buffer
        try:
            while not (arrived := list(messenger.arrivals())):
                time.sleep(0.001)
        except ConnectionError as error:
            return str(error)
        finally:
            comm.barrier()
        return [(rank, sum(message)) for rank, message in arrived]

    assert two_hosts.run(run, ("key", "key")) == [[(1, 500_000)], [(0, 0)]]
    assert all("wrong signature" in reply for reply in two_hosts.run(run, ("key", "other")))


def test_stealing_between_hosts(two_hosts, tmp_path):
    def run(endpoint):
        def task(item):
            (tmp_path / str(comm.rank)).touch()
            while len(list(tmp_path.iterdir())) < 2:
                time.sleep(0.01)

        comm = endpoint.group((0, 1))
        tasks = [] if comm.rank else [(i, pickle.dumps(i)) for i in range(40)]
        return [index for index, _ in work(comm, task, tasks, [40, 0], [2, 2], b"key", 0)]

    first, second = two_hosts.run(run)
    assert second and sorted(first + second) == list(range(40))
