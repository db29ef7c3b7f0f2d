"""Attention over a sequence that `cp` splits, against torch's on one device."""

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from onemesh.layout.layout import Split
from onemesh.ops.nn.ring_attention import Shares
from tests.compare import assert_same


def both(mesh, shapes, placements, dtype=torch.float32, **options):
    """Gives the profile of ours."""
    plain = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    ours = [om.distribute_tensor(x.detach(), mesh, placements).requires_grad_() for x in plain]
    outcomes, weights = [], torch.randn(*shapes[0][:-1], shapes[2][-1], dtype=dtype)
    for tensors in (plain, ours):
        torch.manual_seed(1)
        with om.profile() as profile:
            result = F.scaled_dot_product_attention(*tensors, **options)
            (result * weights).sum().backward()
        with torch.no_grad():
            inferred = F.scaled_dot_product_attention(*tensors, **options)
        outcomes.append([result, inferred, *(x.grad for x in tensors)])
    tolerance = 1e-4 if dtype.itemsize > 2 else 5e-2
    assert_same(outcomes[1], outcomes[0], rtol=tolerance, atol=tolerance)
    return profile


def masks(length):
    places = torch.arange(length)
    window = (places[:, None] >= places) & (places[:, None] < places + 3)
    padded = (places[:, None] >= places) & (places >= torch.tensor([0, 7])[:, None, None, None])
    return {
        "window": window,
        "left padding, with rows that see nothing": padded,
        "keys alone": places[None] < length - 6,
        "bias": torch.randn(4, length, length).masked_fill(~window, -torch.inf)[None],
    }


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_masks_and_grouped_heads_on_uneven_pieces(make_mesh, workers):
    mesh, shapes = make_mesh((workers,), ["cp"]), [(2, 4, 13, 8), (2, 2, 13, 8), (2, 2, 13, 8)]
    for options in [{}, {"is_causal": True}, *({"attn_mask": mask} for mask in masks(13).values())]:
        profile = both(mesh, shapes, [om.Shard(2)], enable_gqa=True, **options)
        assert "all_gather" not in profile.collectives


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 2, 9, 8), (1, 2, 14, 8), (1, 2, 14, 8)],
        [(1, 2, 14, 8), (1, 2, 9, 8), (1, 2, 9, 4)],
        [(3, 11, 8)] * 3,
        [(2, 6, 200, 32), (2, 3, 200, 32), (2, 3, 200, 32)],  # in several rounds
    ],
)
def test_other_shapes_under_a_causal_mask(make_mesh, shapes):
    both(make_mesh((3,), ["cp"]), shapes, [om.Shard(-2)], is_causal=True, enable_gqa=len(shapes[0]) > 3)


def test_beside_split_heads_and_in_half_precision(make_mesh):
    mesh, shapes = make_mesh((2, 2), ["cp", "tp"]), [(1, 4, 10, 8), (1, 2, 10, 8), (1, 2, 10, 8)]
    both(mesh, shapes, [om.Shard(2), om.Shard(1)], torch.bfloat16, is_causal=True, enable_gqa=True)


def test_a_row_whose_scores_a_bias_has_drowned_is_the_mean_of_all_values():
    mesh = om.init_device_mesh("cpu", (3,), ["cp"])
    tensors = [torch.randn(2, 4, 13, 8) for _ in range(3)]
    bias = torch.where(masks(13)["left padding, with rows that see nothing"], 0, torch.finfo().min)
    ours = [om.distribute_tensor(x, mesh, [om.Shard(2)]) for x in tensors]
    assert_same(F.scaled_dot_product_attention(*ours, bias), F.scaled_dot_product_attention(*tensors, bias))


def test_a_failure_on_one_worker_stops_no_other(make_mesh):
    mesh = make_mesh((3,), ["cp"])
    table = om.randn(5, 8, device_mesh=mesh)
    ids = om.distribute_tensor(torch.tensor([[[0, 1, 2, 3, 4, 99]]]), mesh, [om.Shard(2)])
    with pytest.raises(om.WorkerError, match="embedding"):
        F.scaled_dot_product_attention(*[F.embedding(ids, table)] * 3, is_causal=True).tolist()
    both(mesh, [(1, 1, 6, 8)] * 3, [om.Shard(2)], is_causal=True)


@pytest.mark.parametrize(("workers", "share"), [(4, 1 / 2), pytest.param(8, 1 / 4, marks=pytest.mark.sweep)])
def test_memory_falls_with_the_workers(workers, share):
    def peak(count):
        mesh = om.init_device_mesh("cpu", (count,), ["cp"])
        with om.profile() as empty:
            pass
        options = {"device_mesh": mesh, "placements": [om.Shard(2)]}
        q, k, v, gradient = (om.randn(1, 4, 1024, 64, **options).requires_grad_() for _ in range(4))
        with om.profile() as profile:
            F.scaled_dot_product_attention(q, k, v, is_causal=True).backward(gradient)
        pairs = zip(profile.workers[:count], empty.workers)
        return max(during.peak_memory_bytes - before.peak_memory_bytes for during, before in pairs)

    assert peak(workers) <= share * peak(1)


@pytest.mark.parametrize(("workers", "length"), [(4, 4096), (8, 1001), (3, 500)])
def test_causal_work_is_equal_at_every_turn(workers, length):
    split = Split.of_lengths((0,), [length // workers + (r < length % workers) for r in range(workers)])
    positions = [
        torch.cat([torch.arange(*pair) for pair in Shares(split, split, True).ranges(split, rank)])
        for rank in range(workers)
    ]
    assert torch.cat(positions).sort().values.tolist() == list(range(length))
    for turn in range(workers):
        pairs = [int((positions[r][:, None] >= positions[r - turn]).sum()) for r in range(workers)]
        assert max(pairs) < 1.05 * min(pairs)
