"""Jobs whose real workers are reached through a tree of relays: `python -m tests.runtime.relay.jobs NAME`.

The controller is this process. Hosts are names, on loopback, and workers are forks.
"""

import contextlib
import io
import os
import secrets
import signal
import sys
import threading
import time

import psutil
import pytest
import torch

import onemesh as om
from onemesh.cli.main import main
from onemesh.runtime.controller import tree
from onemesh.runtime.controller.api import current_pool
from tests.forks import FORK
from tests.processes import PATIENCE, all_end, eventually, free_port, running

ROWS = [om.Shard(0)]


@contextlib.contextmanager
def job(hosts, fan_out, timeout):
    """At its end, no worker, supervisor or relay may be left."""
    os.environ["ONEMESH_TOKEN"], address = secrets.token_hex(16), f"127.0.0.1:{free_port()}"

    def work(host):
        os.environ["ONEMESH_HOST"] = host
        main(["worker", address, "--wait", str(PATIENCE)])

    workers, tree.FAN_OUT = [FORK.Process(target=work, args=(host,), daemon=True) for host in hosts], fan_out
    for worker in workers:
        worker.start()
    om.init(listen=address, num_workers=len(hosts), timeout=timeout, join_timeout=PATIENCE)
    pids = [*relays().values(), *(process.pid for process in psutil.Process().children(recursive=True))]
    try:
        assert formed()
        yield
        om.shutdown()
        assert all_end(pids)
    finally:
        for pid in filter(running, pids):
            os.kill(pid, signal.SIGKILL)


def relays():
    return {relay.host: relay.pid for relay in current_pool().tree.nodes}


def parents():
    return {
        relay.host: node.parent and node.parent.relay.host
        for relay, node in current_pool().tree.nodes.items()
    }


def formed():
    return eventually(lambda: current_pool().tree.formed)


def counting(*workers, count=12):
    return om.arange(float(count), device_mesh=om.DeviceMesh("cpu", workers), placements=ROWS)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    assert eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def check_transfers(mesh):
    # Small pieces are folded, large ones go straight to the controller, and the last fill a round of receipts.
    for shape, dtype in (
        ((3, 7), torch.bfloat16),
        ((50, 3), torch.complex128),
        ((3000, 1000), torch.float32),
    ):
        whole = torch.randn(shape).to(dtype).T
        for placement in (om.Shard(0), om.Shard(1), om.Replicate()):
            assert om.distribute_tensor(whole, mesh, [placement]).to_torch().equal(whole)


def chain():
    """Each relay is the parent of the next, so every fault has hosts below it."""
    with job(["a", "b", "b", "c", "d", "e"], fan_out=1, timeout=60):
        assert parents() == {"a": None, "b": "a", "c": "b", "d": "c", "e": "d"}
        x, pids, state = counting(*range(6)), [info.pid for info in om.workers()], current_pool().tree
        check_transfers(x.device_mesh)
        assert eventually(lambda: state._logged_bytes <= tree._RECEIPT_BYTES)

        with contextlib.redirect_stdout(io.StringIO()) as output:
            om.local_map(lambda piece: print(om.communicator().rank), None)(x)
        assert sorted(output.getvalue().split()) == list("012345")
        with pytest.raises(om.WorkerError, match=r"worker 5: .*Zero"):
            (1 // (x.long() - 11)).to_torch()

        # A frozen worker, with more bytes waiting for it than a backlog is meant for, keeps nothing from the others.
        others = counting(0, 2, 3, 4, 5)
        stop(pids[1])
        large = om.distribute_tensor(torch.ones(10 << 20), om.DeviceMesh("cpu", [1]))
        for _ in range(3):
            large += 1
            assert others.sum().item() == 66
        os.kill(pids[1], signal.SIGCONT)
        assert large.eq(4).all().item()

        # A frozen relay is passed by long before it is lost, and when it thaws no command runs twice.
        below, held = counting(3, 4, 5), x.to_torch_async()
        assert held.result().equal(torch.arange(12.0))
        stop(relays()["b"])
        held = x.add_(1).to_torch_async()
        assert below.add_(1).sum().item() == 78
        os.kill(relays()["b"], signal.SIGCONT)
        assert held.result().equal(torch.arange(12.0) + 1)
        assert x.sum().item() == 78 and formed()

        # The relay outlives the worker that started it, whichever that was.
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(om.WorkerLost, match=rf"Worker 1 \(pid {pids[1]} on b\) is lost: its process has"):
            x.to_torch()
        assert others.sum().item() == 66

        # A relay dies with an answer from below it, and with commands for those below it.
        apart, relay = counting(0, 4, 5), relays()["c"]
        assert parents()["d"] == "c" and apart.sum().item() == 66
        stop(pids[0])
        answered = apart.to_torch_async()
        assert counting(4, 5).sum().item() == 66
        stop(relay)
        commanded = apart.add_(1).to_torch_async()
        current_pool().stream.drain()
        os.kill(relay, signal.SIGKILL)
        with pytest.raises(
            om.WorkerLost, match=rf"Worker 3 .* its relay \(pid {relay} on c\) is lost: .* ended"
        ):
            below.to_torch()
        os.kill(pids[0], signal.SIGCONT)
        assert answered.result().equal(torch.arange(12.0))
        assert commanded.result().equal(torch.arange(12.0) + 1)
        assert [info.id for info in om.workers()] == [0, 2, 4, 5]
        assert formed() and parents() == {"a": None, "b": "a", "d": "b", "e": "d"}
        check_transfers(apart.device_mesh)


def frozen():
    """Nobody thaws the relay, nor the worker."""
    with job(["a", "b", "c", "c"], fan_out=1, timeout=3):
        x, relay, pids = counting(*range(4)), relays()["a"], [info.pid for info in om.workers()]
        stop(relay)
        with pytest.raises(om.WorkerLost, match=rf"Worker 0 .* its relay \(pid {relay} on a\) .* frozen"):
            x.sum().item()
        stop(pids[2])
        with pytest.raises(
            om.WorkerLost, match=rf"Worker 2 \(pid {pids[2]} on c\) is lost: it has not answered"
        ):
            counting(1, 2, 3).sum().item()
        assert counting(1, 3).sum().item() == 66
        assert all_end([relay, pids[0], pids[2]])


def suspended():
    """Ctrl-Z stops the controller, the workers and their supervisors, but not the relays."""
    with job(["a", "b"], fan_out=1, timeout=2):
        x = counting(0, 1)
        pids = [os.getpid(), *(process.pid for process in psutil.Process().children(recursive=True))]
        words = " ".join(map(str, pids))
        os.system(f"kill -STOP {words}; sleep 4; kill -CONT {words}")
        assert x.sum().item() == 66 and len(om.workers()) == 2


def flooded():
    """In the end a worker that takes nothing makes the controller wait, and no relay's memory grows."""
    with job(["a", "b", "c"], fan_out=1, timeout=12):
        mesh, sent = om.DeviceMesh("cpu", [2]), []

        def flood():
            for _ in range(200):
                sent.append(om.distribute_tensor(torch.ones(1 << 20), mesh)[:1].clone())

        stop(pid := om.workers()[2].pid)
        (thread := threading.Thread(target=flood)).start()
        time.sleep(8)  # The tree is given up in this time, since its connections stand still.
        assert len(sent) < 100
        assert all(psutil.Process(relay).memory_full_info().uss < 300 << 20 for relay in relays().values())
        os.kill(pid, signal.SIGCONT)
        thread.join()
        assert torch.cat(sent).sum().item() == 200


if __name__ == "__main__":
    torch.set_num_threads(1)
    {job.__name__: job for job in (chain, frozen, suspended, flooded)}[sys.argv[1]]()
