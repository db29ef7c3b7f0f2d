import pytest
import torch

import onemesh as om

SHARD = [om.Shard(0)]


@pytest.fixture
def x(mesh):
    return om.arange(7, device_mesh=mesh, placements=SHARD)


def test_shapes_are_learned_from_the_workers(x):
    y = om.local_map(lambda t: t[t > 3], SHARD)(x)
    assert y.tolist() == [4, 5, 6] and y.local_shapes == [(0,), (1,), (2,)]
    assert (y + x[:3]).tolist() == [4, 6, 8]


def test_collectives_and_several_results(x):
    def stats(t, *, scale):
        comm, total = om.communicator(), t.sum()
        comm.all_reduce(total)
        return total * scale, t.sum(), torch.tensor([comm.rank], device=t.device), comm.size

    total, pending, ranks, size = om.local_map(stats, [[om.Replicate()], [om.Partial()], SHARD, None])(
        x, scale=2
    )
    assert (total.item(), pending.item(), ranks.tolist(), size) == (42, 21, [0, 1, 2], 3)


def test_the_function_is_taken_as_it_stands_at_the_call(x):
    factor = 2
    scaled = om.local_map(lambda t: t * factor, SHARD)
    first = scaled(x)
    factor = 3
    assert (first[1].item(), scaled(x)[1].item()) == (2, 3)


def test_a_write_reaches_the_input_and_a_result_is_no_alias(x):
    view = x[2:]
    y = om.local_map(lambda t: t.add_(1), SHARD)(x)
    y.zero_()
    assert view.tolist() == [3, 4, 5, 6, 7]


def test_one_worker_raises_between_two_collectives(x):
    def faulty(t):
        comm = om.communicator()
        comm.barrier()
        if comm.rank == 1:
            raise KeyError("only here")
        comm.all_reduce(t.sum())
        return t

    with pytest.raises(om.WorkerError, match=r"(?s)test_local_map.py:\d+.*worker 1.*only here"):
        om.local_map(faulty, SHARD)(x)
    assert om.local_map(lambda t: t + om.communicator().size, SHARD)(x).sum().item() == 42


def test_refusals(x):
    with pytest.raises(RuntimeError, match="gradient"):
        om.local_map(torch.sin, SHARD)(x.float().requires_grad_())
    with pytest.raises(ValueError, match="do not fit together"):
        om.local_map(lambda t: t, [om.Replicate()])(x)
    with pytest.raises(ValueError, match="placements has 2 entries"):
        om.local_map(lambda t: t, SHARD * 2)(x)
    with pytest.raises(RuntimeError, match="only inside"):
        om.communicator()


def test_what_a_worker_prints_reaches_the_user(x, capsys):
    om.local_map(lambda t: print("rank", om.communicator().rank), None)(x)
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0", "rank 1", "rank 2"]


def test_ranks_draw_different_numbers_that_follow_the_seed(x):
    noise = om.local_map(lambda t: torch.rand(1, device=t.device), SHARD)
    om.manual_seed(3)
    first = noise(x).tolist() + noise(x).tolist()
    om.manual_seed(3)
    om.local_map(torch.neg, SHARD)(x)
    assert len(set(first)) == 6 and noise(x).tolist() == first[:3]
