"""Ordinary torch.distributed programs, run once on Gloo and once with only the backend's name changed."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.ranks import Ranks

SIZE = 4


@pytest.fixture
def ranks(_pools):
    if not _pools or _pools[-1].closed:
        _pools.append(Ranks(SIZE, [{"GLOO_SOCKET_IFNAME": "lo"}] * SIZE))
    return _pools[-1]


def launched(endpoint, backend, directory, size, program, hosts=None, options=None):
    """What a program returns, with the process group around it."""
    rank = endpoint.worker_id
    os.environ["ONEMESH_HOST"] = hosts[rank] if hosts else "here"
    os.chdir(directory)
    store = f"file://{directory}/{backend}"
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=size, **options or {})
    try:
        torch.manual_seed(0)
        return program(rank, size)
    finally:
        dist.destroy_process_group()


def data(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def model():
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 7), nn.Tanh(), nn.Linear(7, 3))


def train(module, rank, batch=lambda rank, step: data(10 * step + rank, 5, 6)):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        module(batch(rank, step)).square().mean().backward()
        optimizer.step()


def collectives(rank, size):
    out, after, before = {}, (rank + 1) % size, (rank - 1) % size
    for op in ("SUM", "MIN", "MAX", "PRODUCT"):
        dist.all_reduce(out.setdefault(op, data(rank, 7)), getattr(dist.ReduceOp, op))
    dist.all_reduce(out.setdefault("xor", torch.tensor([rank + 5])), dist.ReduceOp.BXOR)
    out["future"] = dist.all_reduce(data(rank, 9), async_op=True).get_future().wait()[0]
    dist.broadcast(out.setdefault("broadcast", data(rank, 2, 3)), 1)
    dist.reduce(total := data(rank, 5), size - 1)
    out["reduce"] = total if rank == size - 1 else None
    dist.all_gather(
        out.setdefault("list", [torch.empty(2, 3) for _ in range(size)]), data(rank, 2, 3), async_op=True
    )
    dist.barrier()
    dist.all_gather_into_tensor(out.setdefault("flat", torch.empty(2 * size, 3)), data(rank, 2, 3))
    dist.reduce_scatter_tensor(out.setdefault("scattered", torch.empty(3)), data(rank, 3 * size))
    dist.reduce_scatter(out.setdefault("from list", torch.empty(3)), list(data(rank, size, 3)))
    out["gather"] = [torch.empty(2) for _ in range(size)] if rank == 1 else None
    dist.gather(data(rank, 2), out["gather"], dst=1)
    dist.scatter(
        out.setdefault("scatter", torch.empty(2)), list(data(9, size, 2)) if rank == 0 else None, src=0
    )
    sent = list(range(size))
    out["a2a"] = torch.empty(rank * size, 2)
    dist.all_to_all_single(out["a2a"], data(rank, sum(sent), 2), [rank] * size, sent)
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": r} for r in range(size)]

    sends = [dist.isend(data(tag + rank, 4), after, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        dist.recv(out.setdefault(f"tag {tag}", torch.empty(4)), before, tag=tag)
    ring = [
        dist.P2POp(dist.isend, data(rank, 200_000), after),
        dist.P2POp(dist.irecv, out.setdefault("ring", torch.empty(200_000)), before),
    ]
    for work in sends + dist.batch_isend_irecv(ring):
        work.wait()

    for tag in (0, 7):
        if rank == 0:
            heard = {dist.recv(x := torch.empty(3), tag=tag): x for _ in range(1, size)}
            out[f"any source {tag}"] = [heard[source] for source in range(1, size)]
        else:
            dist.send(data(rank + tag, 3), 0, tag=tag)
    with dist._coalescing_manager(async_ops=True) as calls:
        for name in ("first", "second"):
            dist.all_reduce(out.setdefault(name, data(rank, len(name))))
    calls.wait()

    odd = dist.new_group(list(range(1, size, 2)))
    if rank % 2:
        dist.all_reduce(out.setdefault("subgroup", data(rank, 3)), group=odd)
        dist.broadcast(out.setdefault("global root", data(rank, 3)), 1, group=odd)
    dist.barrier()
    return out


def ddp(rank, size):
    torch.manual_seed(rank)  # DDP must send rank 0's weights
    dense = nn.parallel.DistributedDataParallel(model(), bucket_cap_mb=1e-4, find_unused_parameters=True)
    train(dense, rank)
    sparse = nn.parallel.DistributedDataParallel(nn.Embedding(9, 2, sparse=True))
    train(sparse, rank, lambda rank, step: torch.tensor([rank, step, 8][: 1 + rank]))
    return dense.state_dict(), sparse.state_dict()


def fsdp(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, module = init_device_mesh("cpu", (size,)), model()
    for part in (module[0], module[2], module):
        fully_shard(part, mesh=mesh)
    train(module, rank)
    return [parameter.full_tensor().detach() for parameter in module.parameters()]


def dtensor(rank, size):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("dp", "tp"))
    x = distribute_tensor(data(0, 7, 6), mesh, [Shard(0), Shard(1)]).requires_grad_()
    w = distribute_tensor(data(1, 6, 5), mesh, [Replicate(), Shard(0)]).requires_grad_()
    y = (x @ w).redistribute(mesh, [Shard(1), Shard(0)])
    y.square().sum().backward()
    return [tensor.full_tensor().detach().clone() for tensor in (y, x.grad, w.grad)]


def checkpoint(rank, size):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    module, whole = model(), model().state_dict() if rank == 0 else {}
    set_model_state_dict(
        module, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    )
    dcp.async_save(module.state_dict(), checkpoint_id=f"{dist.get_backend()}-checkpoint").result()
    dcp.load(loaded := model().state_dict(), checkpoint_id=f"{dist.get_backend()}-checkpoint")
    return loaded


@pytest.mark.parametrize(
    ("program", "size", "hosts"),
    [
        (collectives, 4, None),
        (collectives, 4, "abab"),
        (ddp, 3, None),
        (ddp, 3, "aab"),
        (fsdp, 3, None),
        (dtensor, 4, None),
        (checkpoint, 2, None),
    ],
)
def test_programs_give_gloos_results(ranks, tmp_path, program, size, hosts):
    theirs, ours = (
        ranks.run(launched, backend, tmp_path, size, program, hosts, on=range(size))
        for backend in ("gloo", "onemesh")
    )
    torch.testing.assert_close(ours, theirs)


def test_a_callback_may_wait_for_a_call_of_its_own(ranks, tmp_path):
    def program(rank, size):
        def summed(tensor):
            return dist.all_reduce(tensor, async_op=True).get_future()

        while rank == 1 and not (tmp_path / "chained").exists():
            time.sleep(0.01)
        chained = summed(torch.ones(1)).then(lambda first: summed(first.value()[0]).wait())
        (tmp_path / "chained").touch()
        return chained.wait()[0].item()

    assert ranks.run(launched, "onemesh", tmp_path, 2, program, on=(0, 1)) == [4, 4]


def test_ranks_that_disagree_are_named_by_their_global_rank(ranks, tmp_path):
    def program(rank, size):
        group = dist.new_group([1, 2, 3])
        if rank == 0:
            return
        with pytest.raises(RuntimeError, match=r"rank 1, rank 2 called .*float32.*; rank 3 called .*int32"):
            dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 3 else torch.float32), group=group)
        with pytest.raises(RuntimeError, match=r"rank 3 called all_to_all\(int32"):
            x = torch.ones(3, dtype=torch.int32 if rank == 3 else torch.float32)
            dist.all_to_all_single(x.clone(), x, group=group)
        if rank == 1:
            dist.send(torch.ones(2), 2)
        elif rank == 2:
            with pytest.raises(RuntimeError, match="rank 1 sent rank 2 has another dtype"):
                dist.recv(torch.ones(2).int(), 1)

    ranks.run(launched, "onemesh", tmp_path, SIZE, program)


@pytest.mark.parametrize("hosts", [None, "abcd"])
def test_a_timeout_names_the_late_rank_not_one_that_waits_for_it(ranks, tmp_path, hosts):
    def program(rank, size):
        aside = dist.new_group()
        work = None if rank == 3 else dist.all_reduce(torch.ones(1), async_op=True)
        dist.barrier(aside)
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
        while rank == 3 and not (tmp_path / "raised").exists():
            time.sleep(0.05)
        with pytest.raises(RuntimeError, match="timed out while rank 0 waited for rank 3"):
            work.wait() if work else dist.all_reduce(torch.ones(1))
        (tmp_path / "raised").touch()

    ranks.run(launched, "onemesh", tmp_path, SIZE, program, hosts)


def test_a_bad_setting_on_one_rank_stops_all_at_once(ranks, tmp_path):
    def body(endpoint):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="spiral"):
            if endpoint.worker_id == 1:
                patch.setenv("ONEMESH_ALGORITHM", "spiral")
            launched(endpoint, "onemesh", tmp_path, 2, None)

    ranks.run(body, on=(0, 1))
    ranks.close()  # torch numbers its groups, and these two have now counted one more than the others


@pytest.mark.parametrize("hosts", [None, "abb"])
def test_a_dead_rank_is_named_even_inside_ddp(ranks, tmp_path, hosts):
    def program(rank, size):
        module = nn.parallel.DistributedDataParallel(model())
        loss = module(data(rank, 5, 6)).sum()
        dist.barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="lost rank 1"):
            loss.backward()

    ranks.start(launched, "onemesh", tmp_path, 3, program, hosts, on=range(3))
    ranks.results(on=(0, 2))
    ranks.close()


@pytest.mark.parametrize("source", [1, None])
@pytest.mark.parametrize("hosts", [None, "ab"])
def test_what_a_rank_sent_outlives_it_and_waiting_for_more_is_an_error(ranks, tmp_path, hosts, source):
    def program(rank, size):
        if rank == 1:
            return dist.send(torch.arange(9), 0)
        while not (tmp_path / "gone").exists():
            time.sleep(0.01)
        dist.recv(x := torch.zeros(9, dtype=torch.int64), source)
        with pytest.raises(RuntimeError, match=r"lost ranks? \[?1"):
            dist.recv(x.clone(), source)
        return x.tolist()

    ranks.start(launched, "onemesh", tmp_path, 2, program, hosts, on=(0, 1))
    ranks.results(on=(1,))
    (tmp_path / "gone").touch()
    assert ranks.results(on=(0,)) == [list(range(9))]


def test_importing_onemesh_is_enough_without_the_entry_point():
    code = "import onemesh, sys; assert 'torch' not in sys.modules; import torch.distributed as dist; "
    code += "dist.init_process_group('onemesh', store=dist.HashStore(), rank=0, world_size=1); dist.barrier()"
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=240)


def test_a_torchrun_program_needs_no_import_and_ends_cleanly(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('onemesh')\n"
        "x = torch.tensor([dist.get_rank() + 1.0])\n"
        "dist.all_reduce(x, async_op=True).get_future().wait()\n"
        "dist.send(x, 1) if dist.get_rank() == 0 else dist.recv(x, 0)\n"
        "print(f'{dist.get_backend()}={x.item()}')\n"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout.count("onemesh=3.0")) == (0, 2), done.stderr


def less_common_calls(rank, size):
    group, out = dist.group.WORLD, {}
    functional = vars(torch)["ops"]._c10d_functional  # `torch.ops` would be pickled with this function
    with torch.profiler.profile() as profile:
        group.allreduce(tensor=out.setdefault("max", data(rank, 3)), op=dist.ReduceOp.MAX).wait()
    out["profiled"] = "c10d::allreduce_" in {event.name for event in profile.events()}
    group.broadcast(
        tensor=out.setdefault("broadcast", data(rank, 3)), root=1, timeout=timedelta(seconds=60)
    ).wait()
    group.reduce(tensor=(total := data(rank, 3)), root=1, op=dist.ReduceOp.MIN).wait()
    out["reduce"] = total if rank == 1 else None
    group.allgather(
        output_tensors=out.setdefault("all", list(torch.empty(size, 2))), input_tensor=data(rank, 2)
    ).wait()
    into = functional.all_gather_into_tensor_out(
        data(rank, 2), size, group.group_name, out=torch.empty(2 * size)
    )
    out["into"] = functional.wait_tensor(into)
    return out


def test_keywords_gathers_into_a_tensor_and_the_profiler(ranks, tmp_path):
    ours, theirs = (
        ranks.run(launched, name, tmp_path, SIZE, less_common_calls) for name in ("onemesh", "gloo")
    )
    torch.testing.assert_close(ours, theirs)


def backend_for_cpus(rank, size):
    with torch.profiler.profile() as profile:
        dist.all_reduce(total := torch.ones(1))
    names = {event.name for event in profile.events()}
    return total.item(), dist.group.WORLD.name(), "onemesh:all_reduce" in names


@pytest.mark.parametrize(
    ("backends", "name", "ours"),
    [
        ("cpu:gloo,cuda:onemesh", "onemesh", False),
        ("cpu:onemesh", "onemesh", True),
    ],
)
def test_a_backend_string_gives_each_device_to_the_one_that_it_names(ranks, tmp_path, backends, name, ours):
    assert ranks.run(launched, backends, tmp_path, SIZE, backend_for_cpus) == [(SIZE, name, ours)] * SIZE


def test_a_program_that_does_not_ask_for_the_backend_sees_no_change():
    script = """
import torch.distributed as dist
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name(), dist.is_backend_available("onemesh"))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=240)
    assert done.stdout.split()[-2:] == ["gloo", "True"], done.stderr
