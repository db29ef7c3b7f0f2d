import contextlib
import secrets

import pytest

from onemesh.worker.tasks.mailbox import Mailbox
from onemesh.worker.tasks.stealing import Peer, batch_size, victims, work
from tests.ranks import Ranks


def test_a_batch_pays_for_its_fetch():
    assert batch_size(100, task_seconds=1, task_bytes=100, latency=1e-3) == 50
    assert batch_size(1, task_seconds=1, task_bytes=100, latency=1e-3) == 1
    assert batch_size(100, task_seconds=2**-15, task_bytes=0, latency=1e-3) == 66
    assert batch_size(100, task_seconds=1e-6, task_bytes=0, latency=1e-3) == 0
    assert batch_size(100, task_seconds=1e-2, task_bytes=10**8, latency=1e-3) == 0


def test_the_nearest_are_asked_first():
    assert victims(2, [2, 4, 0, 2, 4, 0]) == [5, 3, 0, 1, 4]


@pytest.mark.parametrize("bind", [None, "127.0.0.1"])
def test_only_holders_of_the_key_are_heard(bind):
    name, heard = secrets.token_hex(8), []

    def mailbox(suffix, key, bind=None):
        return contextlib.closing(
            Mailbox(name + suffix, bind, key, lambda question: heard.append(1) or question * 2)
        )

    with (
        mailbox("", b"right", bind) as server,
        mailbox("a", b"right") as friend,
        mailbox("b", b"wrong") as stranger,
    ):
        place = (bind, server.port) if bind else name
        assert bool(server.port) == bool(bind)
        with pytest.raises(OSError):
            stranger.ask(place, b"hello", lambda: None)
        assert not heard
        assert friend.ask(place, b"ab" * 500_000, lambda: None) == b"ab" * 1_000_000


def test_stealing_between_machines():
    peers = [Peer(secrets.token_hex(8), machine, "127.0.0.1") for machine in "ab"]

    def run(endpoint):
        import pickle
        import time

        comm = endpoint.group((0, 1))
        tasks = [] if comm.rank else [(i, pickle.dumps(0.02)) for i in range(40)]
        return [index for index, _ in work(comm, time.sleep, tasks, peers, [2, 2], b"key")]

    with Ranks(2) as ranks:
        first, second = ranks.run(run)
    assert second and sorted(first + second) == list(range(40))
