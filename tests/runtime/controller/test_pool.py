"""Local workers that fail, die, freeze or idle. Lost ones are replaced by the next mesh."""

import asyncio
import ctypes
import inspect
import os
import random
import signal
import sys
import threading
import time

import psutil
import pytest
import torch

import onemesh as om
from onemesh import one_gpu
from onemesh.devices.device import Card
from onemesh.devices.inventory import Gpus
from onemesh.runtime.controller.answers import Future
from onemesh.runtime.controller.api import current_pool
from onemesh.topology.machine import Device, Machine
from onemesh.torch_compat import interrupts
from tests.processes import all_end, eventually, pool_set_aside

TIMEOUT = 2
ROWS = [om.Shard(0)]


@pytest.fixture(scope="module", autouse=True)
def _own_pool():
    with pool_set_aside():
        om.init(timeout=TIMEOUT)
        counting(om.init_device_mesh("cpu", (3,))).sum().item()  # A first op imports much of torch.
        yield


@pytest.fixture
def mesh():
    return om.init_device_mesh("cpu", (3,))


def counting(mesh, count=12):
    return om.arange(float(count), device_mesh=mesh, placements=ROWS)


def pid_of(worker):
    return next(info.pid for info in om.workers() if info.id == worker)


def seconds_to_lose(worker, action, cause):
    start = time.monotonic()
    with pytest.raises(om.WorkerLost, match=f"Worker {worker} .* {cause}") as lost:
        action()
    assert lost.value.worker_id == worker
    return time.monotonic() - start


@pytest.mark.parametrize("rank", range(3))
def test_a_killed_worker_is_named_and_replaced(mesh, rank):
    victim, x = mesh.workers[rank], counting(mesh)
    apart = counting(om.DeviceMesh("cpu", [worker for worker in mesh.workers if worker != victim]))
    os.kill(pid_of(victim), signal.SIGKILL)
    assert seconds_to_lose(victim, lambda: x.sum().item(), "killed") < 5
    seconds_to_lose(victim, lambda: (x + 1).to_torch(), "killed")
    assert victim not in [info.id for info in om.workers()]
    assert apart.sum().item() == 66
    replaced = om.init_device_mesh("cpu", (3,))
    assert victim not in replaced.workers
    assert apart.redistribute(replaced, ROWS).sum().item() == 66
    om.synchronize()


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "killed"), (signal.SIGSTOP, "frozen")])
def test_workers_in_a_collective_with_a_lost_one_are_released(mesh, number, cause):
    def fall(piece):
        if om.communicator().rank == 1:
            time.sleep(0.1)
            os.kill(os.getpid(), number)
        om.communicator().all_reduce(piece)
        return piece

    victim, x = mesh.workers[1], counting(mesh)
    pid = pid_of(victim)
    assert seconds_to_lose(victim, lambda: om.local_map(fall, ROWS)(x), cause) < TIMEOUT + 3
    assert all_end([pid])
    assert counting(om.DeviceMesh("cpu", mesh.workers[::2])).sum().item() == 66
    om.synchronize()


def test_a_controller_that_waits_for_room_in_the_stream_hears_of_a_frozen_worker(mesh):
    def flood():
        while True:
            om.distribute_tensor(torch.zeros(1 << 20), mesh)

    os.kill(pid_of(mesh.workers[0]), signal.SIGSTOP)
    seconds_to_lose(mesh.workers[0], flood, "frozen")
    assert counting(om.DeviceMesh("cpu", mesh.workers[1:])).sum().item() == 66


def test_a_loss_is_reported_to_a_reader_on_other_workers(mesh):
    victim, x = mesh.workers[2], counting(mesh)
    os.kill(pid_of(victim), signal.SIGSTOP)
    moved = x.redistribute(om.DeviceMesh("cpu", mesh.workers[:2]), ROWS)
    seconds_to_lose(victim, moved.to_torch, "frozen")


def test_a_crash_is_named_to_one_who_awaits_and_by_synchronize(mesh):
    async def fetch(future):
        return await future

    victim, x = mesh.workers[0], counting(mesh)
    pid = pid_of(victim)
    os.kill(pid, signal.SIGSTOP)
    future = x.to_torch_async()
    os.kill(pid, signal.SIGTERM)
    os.kill(pid, signal.SIGCONT)
    seconds_to_lose(victim, lambda: asyncio.run(fetch(future)), "signal 15")
    os.kill(pid := pid_of(victim := mesh.workers[1]), signal.SIGKILL)
    assert all_end([pid])
    seconds_to_lose(victim, om.synchronize, "killed")
    om.synchronize()


def test_an_op_that_holds_the_gil_past_the_timeout_is_no_loss(mesh):
    def slow(piece):
        if om.communicator().rank == 0:
            ctypes.PyDLL(None).sleep(TIMEOUT + 1)  # PyDLL keeps the GIL
        om.communicator().barrier()
        return piece + 1

    assert om.local_map(slow, ROWS)(counting(mesh)).sum().item() == 78


def test_a_failed_op_names_its_line_and_spoils_only_what_depends_on_it(mesh):
    x = counting(mesh, 6)
    divisors = om.tensor([1, 1, 1, 1, 0, 1], device_mesh=mesh, placements=ROWS)
    bad, line = x.long() // divisors, inspect.currentframe().f_lineno
    elsewhere = om.DeviceMesh("cpu", mesh.workers[:1])
    for spoilt in (bad, bad.sum(), bad.redistribute(mesh, [om.Replicate()]), bad.redistribute(elsewhere) + 1):
        with pytest.raises(om.WorkerError, match=f"test_pool.py:{line} .*worker {mesh.workers[2]}: .*Zero"):
            spoilt.to_torch()
        assert x.sum().item() == x.redistribute(elsewhere).sum().item() == 15
    om.synchronize()
    x.long() % divisors
    with pytest.raises(om.WorkerError, match="remainder"):
        om.synchronize()
    om.synchronize()


def test_an_old_loss_does_not_explain_a_new_disagreement(mesh):
    os.kill(pid_of(mesh.workers[0]), signal.SIGKILL)
    seconds_to_lose(mesh.workers[0], lambda: counting(mesh).to_torch(), "killed")

    def disagree(piece):
        om.communicator().all_reduce(torch.ones(1 + om.communicator().rank))
        return piece

    with pytest.raises(om.WorkerError, match="disagree"):
        om.local_map(disagree, ROWS)(counting(om.init_device_mesh("cpu", (3,))))


@pytest.mark.timeout(300, method="thread")  # which leaves the alarm to us
def test_ctrl_c_at_any_moment_leaves_the_pool_and_its_tensors_whole(mesh, monkeypatch):
    def work(count):
        y = x[:count].clone()
        y[1:].add_(1)
        assert y.sum().item() == count * (count + 1) // 2 - 1

    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    interrupts.install_hook()  # pytest has put its own hook in place of ours
    x, draw = counting(mesh, 40), random.Random(0)
    work(40)
    handlers = {n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGALRM, signal.SIGINT)}
    try:
        for _ in range(300):
            count = draw.randrange(1, 40)  # so that some land in planning
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-4, 2e-3))
                while True:
                    work(count)
            work(count)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)
    om.synchronize()


def test_what_a_worker_prints_reaches_the_user(mesh, capsys):
    om.local_map(lambda piece: print("rank", om.communicator().rank), None)(counting(mesh))
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0", "rank 1", "rank 2"]


def test_eight_workers_share_the_cores_open_no_port_and_rest_when_idle():
    x = counting(om.init_device_mesh("cpu", (8,)), 64)
    for _ in range(50):
        x = x - x.mean()
    assert x.tolist() == [index - 31.5 for index in range(64)]
    workers = [psutil.Process(info.pid) for info in om.workers()]
    threads = om.local_map(lambda piece: torch.get_num_threads(), None)(x)
    assert threads <= max(1, len(os.sched_getaffinity(0)) // len(workers))
    processes = [*workers, workers[0].parent()]
    assert [port for process in processes for port in process.net_connections("inet")] == []

    time.sleep(1.2)  # A worker tidies its heap as it falls idle.
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(2.5)
    assert max(sum(process.cpu_times()[:2]) - then for process, then in zip(processes, before)) < 0.025


def test_a_forking_data_loader_does_no_harm(mesh):
    total = om.zeros(4, device_mesh=mesh, placements=ROWS)
    for batch in torch.utils.data.DataLoader(
        torch.arange(16.0), 4, num_workers=1, multiprocessing_context="fork"
    ):
        total += batch
    assert total.tolist() == [24, 28, 32, 36]


def test_threads_of_the_user_can_each_read_their_own_values(mesh):
    tensors, results = [counting(mesh) * scale for scale in range(4)], {}
    threads = [
        threading.Thread(target=lambda i=i, x=x: results.update({i: x.to_torch().sum().item()}))
        for i, x in enumerate(tensors)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert results == {scale: 66 * scale for scale in range(4)}


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_a_clear_error(mesh):
    with pytest.raises(RuntimeError, match='"cuda" mesh needs a GPU, but torch finds none'):
        om.init_device_mesh("cuda", (2,))
    assert counting(mesh).sum().item() == 66


@pytest.mark.skipif(torch.cuda.is_available(), reason="it makes up GPUs")
def test_workers_are_pinned_near_the_gpus_that_they_report(mesh, monkeypatch):
    pool, cpus = current_pool(), sorted(os.sched_getaffinity(0))
    near = [cpus[-1:], cpus[:1]]
    machine = Machine(tuple(Device(f"bus{index}", cpus=tuple(own)) for index, own in enumerate(near)))
    (found := Future()).set_result([Gpus([Card("a", "bus0"), Card("b", "bus1")], machine, frozenset())] * 3)
    ask, binds = pool.ask, []
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="more workers than GPUs"):
        patch.setattr(
            pool, "ask", lambda who, what, *args: found if what == "gpus" else ask(who, what, *args)
        )
        patch.setattr(pool.stream, "emit", binds.append)
        patch.setattr(one_gpu, "adapt", lambda: None)
        om.init_device_mesh("cuda", (3,))
    assert [(bind.gpu, bind.shared) for bind in binds] == [(0, True), (1, False), (0, True)]
    for info, own in zip(om.workers(), [*near, near[0]]):
        assert all(
            os.sched_getaffinity(thread.id) == set(own) for thread in psutil.Process(info.pid).threads()
        )
        os.kill(info.pid, signal.SIGKILL)  # The next test gets workers that have no made-up GPU.
    assert eventually(lambda: not set(mesh.workers) & set(pool.alive))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"timeout": 0}, "timeout must be a positive"),
        ({"timeout": "30"}, "timeout must be a positive"),
        ({"join_timeout": float("nan")}, "join_timeout must be a positive"),
        ({"num_workers": 1.5}, "num_workers must be an integer"),
        ({"ray": "auto", "listen": "localhost:1"}, "not both"),
        ({"ray": True}, "ray must be an address"),
        ({"listen": "localhost:1"}, "needs num_workers"),
        ({"cpus_per_worker": 2}, "needs ray="),
        ({}, "already running"),
    ],
)
def test_bad_arguments_leave_the_workers_alone(mesh, arguments, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        om.init(**arguments)
    assert counting(mesh).sum().item() == 66


def test_after_shutdown_old_tensors_say_so_and_a_new_mesh_works(mesh):
    old = counting(mesh)
    pids = [info.pid for info in om.workers()]
    os.kill(pids[0], signal.SIGSTOP)
    om.shutdown()
    assert not any(map(psutil.pid_exists, pids))
    assert om.workers() == []
    new = om.init_device_mesh("cpu", (2,))
    assert new.workers == (0, 1)
    assert counting(new).sum().item() == 66
    for use in (old.to_torch, old.sum, lambda: counting(new) + old):
        with pytest.raises(RuntimeError, match="shut down"):
            use()
