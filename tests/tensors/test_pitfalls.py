"""Cases that other distributed tensors get wrong, each with its right value."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onemesh as om
from tests.compare import assert_same, check, place


@pytest.fixture
def split(make_mesh):
    def distribute(values, workers=2, dim=0):
        return om.distribute_tensor(torch.as_tensor(values), make_mesh((workers,)), [om.Shard(dim)])

    return distribute


def test_reductions_are_of_the_whole(split):
    assert split(torch.arange(4.0)).sum().item() == 6
    assert split(torch.arange(12.0).view(3, 4)).mean().item() == 5.5


def test_losses_weigh_every_element_alike(make_mesh):
    mesh, rows = make_mesh((2,)), [om.Shard(0)]
    check(F.mse_loss, [torch.randn(5), torch.randn(5)], mesh, [rows, rows])
    labels, weights = torch.tensor([0, -100, -100, 2, 1]), torch.tensor([1.0, 2, 7])
    check(lambda x, y: F.cross_entropy(x, y, weights), [torch.randn(5, 3), labels], mesh, [rows, rows])


def test_an_empty_shard_takes_no_part(split):
    x = split([[-3.0, -1], [-2, -4]], workers=3)
    assert (x.max().item(), x.argmax().item(), x.view(-1).tolist()) == (-1, 1, [-3, -1, -2, -4])


def test_argmax_gives_the_first_global_index(split):
    assert [split(values).argmax().item() for values in ([10, 5, 3, 8], [1, 5, 3, 8], [1, 8, 8, 8])] == [
        0,
        3,
        1,
    ]


def test_a_pending_sum_is_one_number(split):
    total = split(torch.arange(10)).sum()
    assert (total + 10).item() == 55
    assert split(torch.arange(10)).sum().clamp_(max=2).item() == 2


def test_abs_does_not_pass_a_pending_sum(mesh):
    x = torch.randn(6)
    assert_same(place(x, mesh, [om.Partial()]).abs(), x.abs())


def test_a_write_reaches_the_base_and_every_view(split):
    def program(v):
        views = v.t(), v[1], v.view(-1), v.diagonal()
        v[:2].zero_()
        v[1:-1, 1:-1] = torch.arange(6.0).view(3, 2)
        v[0, :] = 1.0
        return v, views

    x = torch.randn(5, 4)
    for dim in range(2):
        assert_same(program(split(x, dim=dim)), program(x.clone()))


def test_a_reshape_that_cuts_across_shards_is_still_a_view(split):
    theirs = torch.arange(96.0).view(12, 8)
    ours = split(theirs, workers=4, dim=1)
    assert_same(ours.view(16, 6), theirs.view(16, 6))
    for x in (ours, theirs):
        x.view(16, 6)[3:9, 2] = -1
    assert_same(ours, theirs)


def test_batch_norm_and_convolution_see_the_whole_image(mesh):
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Conv2d(2, 3, 3, padding=1))
    check(model, [torch.randn(2, 2, 8, 5)], mesh, [[om.Shard(2)]])


def test_random_values_do_not_depend_on_the_layout(make_mesh):
    def draw(workers, placement):
        om.manual_seed(3)
        x = om.randn(5, 7, device_mesh=make_mesh((workers,)), placements=[placement])
        return x, F.dropout(x)

    first = [x.to_torch() for x in draw(1, om.Replicate())]
    assert first[0].unique().numel() == 35
    assert_same(draw(2, om.Shard(0)), first)
    assert_same(draw(3, om.Shard(1)), first)


def test_a_number_is_never_stale(split):
    x = split([1.0, 1, 1])
    assert [(x.mean() * i).item() for i in (1, 2, 3)] == [1, 2, 3]


def test_steps_of_an_optimizer_add_no_plans_and_no_memory(split):
    weight = split(torch.randn(6)).requires_grad_()
    optimizer, pool = torch.optim.AdamW([weight]), weight._node.value.pool

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
        return set(pool.plans), [worker.memory_bytes for worker in om.workers()]

    plans, memory = train(3)
    later_plans, later_memory = train(50)
    assert later_plans <= plans
    assert all(later <= before for later, before in zip(later_memory, memory))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32])
def test_equal_numbers_of_different_types_promote_differently(split, dtype):
    x = torch.tensor([0, 1, 1], dtype=dtype)
    assert_same([split(x) + n for n in (1, 1.0, True)], [x + n for n in (1, 1.0, True)])


def test_gradients_are_clipped_over_split_and_plain_parameters(split):
    ours, plain = split([0.0, 0]).requires_grad_(), torch.zeros(1, requires_grad=True)
    ours.grad, plain.grad = split([3.0, 4]), torch.tensor([12.0])
    assert nn.utils.clip_grad_norm_([ours, plain], 1.3).item() == pytest.approx(13)
    assert_same([ours.grad, plain.grad], [torch.tensor([0.3, 0.4]), torch.tensor([1.2])])


def test_a_step_reduces_each_gradient_once(split):
    batch = split(torch.randn(6, 8))
    weight = om.randn(8, 8, device_mesh=batch.device_mesh, requires_grad=True)
    optimizer = torch.optim.AdamW([weight])
    with om.profile() as profile:
        (batch @ weight).square().sum().backward()
        optimizer.step()
    assert profile.bytes_moved == 2 * weight.nbytes


def test_awkward_heads_and_an_empty_cache(make_mesh):
    def attend(x, weight):
        q, k, v = (part.view(5, 9, 2).transpose(0, 1) for part in (x @ weight).split(18, -1))
        return F.scaled_dot_product_attention(q, torch.cat([torch.tensor([]), k], -2), v)

    check(attend, [torch.randn(5, 4), torch.randn(4, 54)], make_mesh((2,)), [None, [om.Shard(1)]])


def test_a_failure_on_one_worker_spoils_only_its_own_results(split):
    x = split([[4, 4], [4, 4]])
    if x.device_mesh.device_type == "cpu":
        failed, cause = (x // split([[1, 1], [1, 0]])).sum(), "ZeroDivisionError"
    else:  # A GPU divides by zero without complaint.
        failed, cause = x.gather(1, split([[1, 1], [1, 2]])).sum(), "out of bounds"
    with pytest.raises(om.WorkerError, match=cause):
        (failed + 1).item()
    assert x.sum().item() == 16
