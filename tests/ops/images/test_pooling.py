import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import check


def random_pooling(rng):
    ndim, kind = rng.choice([1, 2, 2, 3]), rng.choice(["max", "avg", "adaptive_max", "adaptive_avg"])
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(ndim)] for most in (4, 3, 2))
    padding = [rng.randint(0, k // 2) for k in kernel]
    options = {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": rng.random() < 0.5}
    if "adaptive" in kind:
        options = {"output_size": [rng.randint(1, 8) for _ in range(ndim)]}
    elif kind == "max":
        options["dilation"] = dilation
    else:
        options["count_include_pad"] = rng.random() < 0.5
    if "max" in kind:
        options["return_indices"] = True
    sizes = [d * (k - 1) + rng.randint(1, 8) for k, d in zip(kernel, dilation)]
    # Few values, so that there are ties.
    x = torch.randint(-2, 3, (*[2] * rng.randint(1, 2), *sizes)).double()
    return partial(getattr(F, f"{kind}_pool{ndim}d"), **options), x


def random_interpolation(rng):
    ndim = rng.choice([1, 2, 2, 3])
    linear = ["linear", "bilinear", "trilinear"][ndim - 1]
    mode = rng.choice(["nearest", "nearest-exact", "area", linear, "bicubic" if ndim == 2 else linear])
    if rng.random() < 0.5:
        options = {"size": [rng.randint(2, 14) for _ in range(ndim)]}
    else:
        options = {"scale_factor": [rng.choice([0.4, 0.5, 1.0, 1.7, 2.0, 3.0]) for _ in range(ndim)]}
    if mode in (linear, "bicubic"):
        options.update(align_corners=rng.random() < 0.5, antialias=ndim == 2 and rng.random() < 0.4)
    sizes = [rng.randint(3, 40 if ndim < 3 else 8) for _ in range(ndim)]
    return partial(F.interpolate, mode=mode, **options), torch.randn(2, 3, *sizes, dtype=torch.float64)


def random_patches(rng):
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(2)] for most in (3, 3, 2))
    options = kernel, dilation, [rng.randint(0, 3), 1], stride
    x = torch.randn(*[2] * rng.randint(1, 2), rng.randint(5, 9), 6, dtype=torch.float64)

    def function(x):
        patches = F.unfold(x, *options)
        windows = [x.unfold(dim, size, step) for dim, size, step in zip((-2, -1), kernel, stride)]
        return patches, F.fold(patches * patches, x.shape[-2:], *options), [w * w for w in windows]

    return function, x


@pytest.mark.parametrize(
    ("make", "seed"),
    [
        (make, seed)
        for make, count in ((random_pooling, 60), (random_interpolation, 40), (random_patches, 15))
        for seed in range(count)
    ],
)
def test_random_windows_match_torch(make_mesh, make, seed):
    rng = random.Random(seed)
    mesh = make_mesh(rng.choice([(3,), (4,), (2, 2)]))
    function, x = make(rng)
    if x.ndim == 4 and seed % 3 == 1 and "3d" not in getattr(function, "func", function).__name__:
        x = x.to(memory_format=torch.channels_last)
    for first in (0, -min(x.ndim - 1, 2)):
        placements = [om.Shard(rng.randrange(first, x.ndim if first == 0 else 0)) for _ in mesh.shape]
        check(function, [x], mesh, [placements], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_windows_that_depend_on_data(mesh, dim):
    samples = torch.rand(2, 4, 2)

    def function(x):
        unpooled = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        return unpooled, F.fractional_max_pool2d(x, 2, output_size=3, _random_samples=samples)

    check(function, [torch.randn(2, 4, 8, 6)], mesh, [[om.Shard(dim)]])


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), 2),
        (partial(F.avg_pool2d, kernel_size=2), 0),
        (partial(F.interpolate, scale_factor=2), 0),
        (partial(F.interpolate, scale_factor=2, mode="bilinear"), 4),
        (lambda x: x.unfold(2, 3, 1).sum(-1), 4),
    ],
)
def test_only_the_halo_moves(mesh, function, rows):
    x = om.randn(1, 1, 30, 10, device_mesh=mesh, placements=[om.Shard(2)])
    with om.profile() as profile:
        function(x)
    assert profile.bytes_moved == rows * 10 * 4
