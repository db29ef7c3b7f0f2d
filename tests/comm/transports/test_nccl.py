"""The GPU transport: on GPUs where there are any, and everywhere on CPU tensors with Gloo in NCCL's place."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import onemesh as om
from onemesh.comm.communicator import Communicator
from onemesh.comm.failure import CommError
from onemesh.comm.transports.nccl import NcclTransport
from onemesh.torch_compat.groups import wrap_backend
from tests import emulated_gpu
from tests.comm.cases import CHECKS, reduced, same, values
from tests.processes import pool_set_aside
from tests.ranks import Ranks

DEVICES = ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)]


def stand_in(store, rank, size, device, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    return wrap_backend(backend, store, device, dist.ProcessGroup.BackendType.GLOO)


def connect(endpoint, device, size, tag, checked=False, make_group=stand_in):
    workers = tuple(range(size))
    if device == "cuda":
        torch.cuda.set_device(endpoint.worker_id % torch.cuda.device_count())
        return endpoint.group(workers, torch.device("cuda"), tag, checked)
    endpoint.group(workers, tag=tag)
    side = endpoint.transports()[-1]
    return Communicator(
        NcclTransport(side, torch.device("cpu"), [endpoint.address] * size, checked, make_group)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [4, 2, 1])
def test_the_librarys_collectives_and_our_schedules_match_torch(ranks, device, size):
    def body(endpoint):
        comm, results = connect(endpoint, device, size, "all"), []
        for comm.algorithm in (None, "ring", "tree", "halving_doubling"):
            results += [check(comm, count) for check in CHECKS.values() for count in (0, 3, 4000)]
        return results

    first, *others = ranks.run(body, on=range(size))
    assert all(bits == first for bits in others)


@pytest.mark.parametrize("device", DEVICES)
def test_what_the_library_lacks_runs_on_our_schedules(ranks, device):
    cases = [(torch.int16, "sum"), (torch.bool, "sum"), (torch.int32, "xor"), (torch.complex64, "product")]
    cases += [(torch.complex64, "sum"), (torch.float16, "mean"), (torch.int64, "min"), (torch.uint16, "max")]

    def body(endpoint):
        comm = connect(endpoint, device, 3, "types")
        for dtype, op in cases:
            x = values(comm, comm.rank, 50, dtype)
            comm.all_reduce(x, op)
            torch.testing.assert_close(x, reduced(comm, 50, dtype, op))
        x = torch.arange(3.0, device=comm.device)
        x[comm.rank] = torch.nan
        comm.all_reduce(x, "max")
        assert x.isnan().all()

    ranks.run(body, on=range(3))


@pytest.mark.parametrize("device", DEVICES)
def test_a_pair_needs_no_third_rank_and_failures_are_named(ranks, device):
    def body(endpoint):
        comm = connect(endpoint, device, 3, "pair", checked=True)
        if comm.rank:
            x, other = torch.empty(9, device=comm.device), 3 - comm.rank
            comm.exchange([(other, values(comm, comm.rank, 9))], [(other, x)])
            same(x, values(comm, other, 9))
        with pytest.raises(CommError, match=r"worker 2 called all_reduce\(size 2"):
            comm.all_reduce(torch.ones(1 + comm.rank // 2, device=comm.device))
        parts = [torch.ones(1, device=comm.device) for _ in range(6)]
        parts[5] = torch.ones(1 + (comm.rank == 1), device=comm.device)
        with pytest.raises(CommError, match="worker 1 sent is not what worker 2 expected"):
            comm.all_to_all(parts[:3], parts[3:])
        endpoint.group((0, 1, 2)).barrier()
        if comm.rank == 0:
            comm.abort()
        with pytest.raises(CommError, match="aborted by worker 0"):
            comm.all_reduce(torch.ones(1, device=comm.device))

    ranks.run(body, on=range(3))


def test_the_library_gets_its_ranks_in_rack_order():
    def body(endpoint):
        places = []

        def noting(store, rank, *rest):
            places.append(rank)
            return stand_in(store, rank, *rest)

        comm = connect(endpoint, "stand-in", 4, "racks", make_group=noting)
        for name in ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"):
            CHECKS[name](comm, 100)
        return places

    places = [{"ONEMESH_HOST": f"node{rank}", "RACK_ID": str(rank % 2)} for rank in range(4)]
    with Ranks(4, places) as ranks:
        assert ranks.run(body) == [[0, 0], [2, 1], [1, 2], [3, 3]]


@pytest.mark.gpu
def test_the_backend_runs_ddp_and_a_batched_ring_on_gpus(ranks, tmp_path):
    def body(endpoint):
        rank = endpoint.worker_id
        torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group("onemesh", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        module = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
        module(torch.tensor([1.0 + rank]).cuda()).backward()
        out, into = torch.full((1 << 22,), rank).cuda(), torch.full((1 << 22,), 9).cuda()
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, out, 1 - rank), dist.P2POp(dist.irecv, into, 1 - rank)]
        ):
            work.wait()
        result = module.module.weight.grad.item(), into.unique().item()
        dist.destroy_process_group()
        return result

    assert ranks.run(body, on=(0, 1)) == [(1.5, 1), (1.5, 0)]


emulated = pytest.mark.skipif(not emulated_gpu.is_active(), reason="only the emulated NCCL can be watched")


@pytest.mark.gpu
@emulated
@pytest.mark.parametrize(
    ("counts", "expected"),
    [([4, 4, 3], ["all_gather", "reduce_scatter"]), ([9, 0, 1], ["broadcast"] * 2 + ["reduce"] * 2)],
)
def test_uneven_bfloat16_parts_go_through_the_librarys_collectives_as_they_are(ranks, counts, expected):
    def body(endpoint):
        comm, total = connect(endpoint, "cuda", 3, "uneven"), sum(counts)
        own = slice(sum(counts[: comm.rank]), sum(counts[: comm.rank + 1]))
        whole, calls = (
            torch.empty(total, dtype=torch.bfloat16, device=comm.device),
            dist.ProcessGroupNCCL.calls,
        )
        part = torch.empty_like(whole[own])
        calls.clear()
        comm.all_gather(whole, values(comm, 0, total, whole.dtype)[own], counts)
        same(whole, values(comm, 0, total, whole.dtype))
        comm.reduce_scatter(part, values(comm, comm.rank, total, whole.dtype), "sum", counts)
        same(part, reduced(comm, total, whole.dtype)[own])
        comm.all_reduce(whole)
        return [name for name, _ in calls], {dtype for name, dtype in calls if "reduce" in name}

    assert ranks.run(body, on=range(3)) == [([*expected, "all_reduce"], {torch.bfloat16})] * 3


@pytest.mark.gpu
@emulated
def test_a_reshard_and_a_stencil_make_one_communicator_each():
    def made(_):
        return dist.ProcessGroupNCCL.made

    with pool_set_aside():
        mesh, plain = om.init_device_mesh("cuda", (8,)), torch.randn(16, 16)
        x = om.distribute_tensor(plain, mesh, [om.Shard(0)])
        assert torch.equal(x.redistribute(mesh, [om.Shard(1)]).to_torch(), plain)
        assert torch.equal(x.roll(1, 0).redistribute(mesh, [om.Shard(0)]).to_torch(), plain.roll(1, 0))
        assert om.local_map(made, None)(x) == 1
        om.stencil(lambda u: u[1, 0] + u[-1, 0])(x)
        assert om.local_map(made, None)(x) == 2


@pytest.mark.gpu
def test_calls_that_are_aborted_after_their_wait_give_errors_and_no_garbage(ranks):
    def body(endpoint):
        comms = [connect(endpoint, "cuda", 2, ("garbage", number)) for number in range(2)]
        for comm in comms:
            comm.all_reduce(torch.ones(4, device=comm.device))
            comm.confirm()
        on_cpus, works = endpoint.group((0, 1), tag="garbage"), []
        if endpoint.worker_id == 0:
            works = [comm.all_reduce(torch.ones(4, device=comm.device), async_op=True) for comm in comms]
            for work in works:
                work.wait()  # which returns, as nothing has failed yet
        on_cpus.barrier()
        for comm in comms if endpoint.worker_id == 1 else ():
            comm.abort()
        for work in works:
            with pytest.raises(CommError, match="aborted by worker 1"):
                work.check.verify()

    ranks.run(body, on=(0, 1))


@pytest.mark.gpu
def test_a_sum_that_a_lost_worker_never_joined_is_an_error_on_a_survivor():
    with pool_set_aside():
        mesh, survivor = om.init_device_mesh("cuda", (2,)), om.DeviceMesh("cuda", [0])
        x = om.ones(4, device_mesh=mesh, placements=[om.Shard(0)])
        earlier = x.sum().redistribute(survivor) * 2
        assert earlier.item() == 8
        os.kill(victim := om.workers()[1].pid, signal.SIGSTOP)
        later = x.sum().redistribute(survivor) * 2
        reading = later.to_torch_async()
        time.sleep(0.3)  # for the survivor to queue it all
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(om.WorkerLost):
            reading.result()
        assert earlier.item() == 8
