import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import check, placements_of


def random_convolution(rng):
    ndim, groups, transposed = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 4]), rng.random() < 0.4
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(ndim)] for most in (4, 3, 2))
    extents = [d * (k - 1) + 1 for k, d in zip(kernel, dilation)]
    padding = [rng.randint(0, (extent - 1) // 2 if transposed else extent) for extent in extents]
    sizes = [rng.randint(1, 7) + max(extent - 2 * p - 1, 0) for extent, p in zip(extents, padding)]
    inner, outer = rng.randint(1, 3), rng.randint(1, 3)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation)]
    weight = (groups * inner, outer) if transposed else (groups * outer, inner)
    shapes = [(rng.randint(1, 4), groups * inner, *sizes), (*weight, *kernel), (groups * outer,)]
    function = partial(getattr(F, f"conv{'_transpose' * transposed}{ndim}d"), **options)
    return function, [torch.randn(shape, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize("seed", range(50))
def test_random_convolutions_match_torch(make_mesh, seed):
    rng = random.Random(seed)
    mesh = make_mesh(rng.choice([(3,), (4,), (2, 2)]))
    function, inputs = random_convolution(rng)
    # torch has other kernels for each of these.
    dtype = rng.choice(
        [torch.float64, torch.float32, torch.int64 if mesh.device_type == "cpu" else torch.float64]
    )
    inputs = [x.round().to(dtype) for x in inputs]
    for others in (False, True):
        placements = [rng.choice(placements_of(x, mesh, True)) if others else None for x in inputs]
        placements[0] = [om.Shard(rng.randrange(inputs[0].ndim)) for _ in mesh.shape]
        check(lambda *args: function(*args).clamp(min=0.5), inputs, mesh, placements, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dim", range(4))
def test_channels_stay_last(mesh, dim):
    x, weight = torch.randn(2, 4, 9, 6).to(memory_format=torch.channels_last), torch.randn(5, 4, 3, 3)
    result = check(partial(F.conv2d, padding=1), [x, weight], mesh, [[om.Shard(dim)], None])
    assert result.stride() == F.conv2d(x, weight, padding=1).stride()


def test_only_the_halo_moves(mesh):
    x = om.randn(1, 2, 30, 10, device_mesh=mesh, placements=[om.Shard(2)])
    with om.profile() as profile:
        y = F.conv2d(x, torch.randn(2, 2, 5, 5), padding=2)
    assert profile.bytes_moved == 2 * 4 * (2 * 10 * 4)  # two cuts, four rows across each
    assert y.local_shapes == x.local_shapes


def test_bad_arguments_raise_at_the_call(mesh):
    x = om.randn(1, 2, 6, 6, device_mesh=mesh, placements=[om.Shard(2)])
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        F.conv2d(x, torch.randn(2, 3, 3, 3))
    with pytest.raises(RuntimeError, match="should be the same"):
        F.conv2d(x, torch.randn(2, 2, 3, 3).double())
