"""A piece with a dimension of size 1 has strides that kernels can take for another memory format."""

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import assert_same, place

SCALES = torch.tensor([0.5, -1.0, 2.0, 1.5])
OPS = {
    "group_norm": lambda x: F.group_norm(x, 2, SCALES, SCALES),
    "batch_norm": lambda x: F.batch_norm(x, None, None, SCALES, SCALES, True),
    "batch_norm in evaluation": lambda x: F.batch_norm(x, SCALES, SCALES.abs(), SCALES, SCALES),
    "instance_norm": F.instance_norm,
    "group_norm of volumes": lambda x: F.group_norm(x.unflatten(2, (2, 2)), 2),
}
OTHER_OPS = {
    "conv2d": lambda x: F.conv2d(x, torch.arange(36.0).view(4, 1, 3, 3).sin(), padding=1, groups=4),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x, torch.arange(32.0).view(4, 2, 2, 2).sin(), stride=2),
    "max_pool2d": lambda x: F.max_pool2d(x, 2, 1, 1),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2, 1, 1),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 2),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
}


@pytest.mark.parametrize("name", [*OPS, *(pytest.param(name, marks=pytest.mark.sweep) for name in OTHER_OPS)])
@pytest.mark.parametrize(("batch", "dim"), [(1, 0), (1, 1), (1, 2), (2, 0), (3, 0)])
def test_images_that_were_tokens_and_become_tokens_again(name, batch, dim, make_mesh):
    function, mesh = (OPS | OTHER_OPS)[name], make_mesh((2,))
    tokens = torch.randn(batch, 8, 4, requires_grad=True)
    # torch's own batch norm gives a wrong gradient for such strides, so the reference has none.
    expected = function(tokens.mT.reshape(batch, 4, 4, 2).contiguous())
    weights = torch.randn(expected.shape)
    (gradient,) = torch.autograd.grad(expected, tokens, weights)
    for contiguous in (False, True):
        ours = place(tokens, mesh, [om.Shard(dim)])
        images = ours.mT.reshape(batch, 4, 4, 2) * 1
        result = function(images.contiguous() if contiguous else images)
        (result.flatten(2).mT * weights.flatten(2).mT.contiguous()).sum().backward()
        assert_same((result, ours.grad), (expected, gradient), rtol=1e-4, atol=1e-4)
