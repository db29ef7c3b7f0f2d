import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onemesh as om
from onemesh.ops.nn.normalization import run_contiguous
from tests.compare import assert_same, check, placements_of

SHAPE = (2, 6, 5, 4)
NORMS = {
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), (6,)),
    "batch, evaluating": (lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b), (6,)),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (6,)),
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b) * F.group_norm(x, 3), (6,)),
    "layer": (lambda x, w, b: F.layer_norm(x, (5, 4), w, b) * F.layer_norm(x, SHAPE), (5, 4)),
    "rms": (lambda x, w, b: F.rms_norm(x, (5, 4), w) + b, (5, 4)),
    "response": (lambda x, w, b: F.local_response_norm(x, 3) * w + b, (4,)),
}


@pytest.mark.parametrize("name", NORMS)
def test_matches_torch(make_mesh, name):
    function, parameter = NORMS[name]
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in (SHAPE, parameter, parameter)]
    mesh = make_mesh((3,))
    for placements in placements_of(inputs[0], mesh, partial=True):
        check(function, inputs, mesh, [placements, None, [om.Shard(0)]])
    check(function, inputs, mesh, [None, [om.Replicate()], [om.Shard(0)]])
    inputs[0] = inputs[0].to(memory_format=torch.channels_last)
    for dims in ((0, 2), (2, 1), (3, 2)):
        check(function, inputs, make_mesh((2, 2)), [list(map(om.Shard, dims)), None, None])


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_are_those_of_the_whole_batch(mesh, kind, dim, distributed):
    theirs = kind(4, momentum=None if dim == 2 else 0.3, affine=True, track_running_stats=True)
    ours = copy.deepcopy(theirs)
    if distributed:
        ours.running_mean = om.distribute_tensor(ours.running_mean, mesh)
        ours.running_var = om.distribute_tensor(ours.running_var, mesh)
    results = []
    for training in (True, True, False):
        x = torch.randn(2, 4, 7) * 3 + 1
        with om.strict():
            results.append(ours.train(training)(om.distribute_tensor(x, mesh, [om.Shard(dim)])))
        assert_same(results[-1], theirs.train(training)(x))
        assert_same(list(ours.buffers()), list(theirs.buffers()))
    results[0].sum().backward()  # later updates of the statistics do not spoil an earlier graph


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
def test_a_large_mean_does_not_swamp_the_variance(mesh, name):
    function, parameter = NORMS[name]
    x, weight, bias = (
        torch.randn(SHAPE, dtype=torch.float64) + 1e9,
        torch.ones(parameter),
        torch.zeros(parameter),
    )
    result = function(om.distribute_tensor(x, mesh, [om.Shard(2)]), weight.double(), bias.double())
    assert_same(result, function(x - 1e9, weight.double(), bias.double()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["batch", "batch, evaluating", "layer"])
def test_a_half_input_takes_either_kind_of_weight(mesh, name, dtype, dim):
    function, parameter = NORMS[name]
    if name == "layer":
        function = lambda x, w, b: F.layer_norm(x, (5, 4), w, b)  # noqa: E731
    inputs = [
        torch.randn(SHAPE).bfloat16(),
        torch.randn(parameter).to(dtype),
        torch.randn(parameter).to(dtype),
    ]
    check(function, inputs, mesh, [[om.Shard(dim)], None, None], rtol=0.05, atol=0.15)


def test_the_kernel_for_gpus_hands_over_one_dtype():
    x, weight = torch.randn(3, 4).bfloat16(), torch.randn(4)
    result, mean, _ = run_contiguous("aten.native_layer_norm.default", True, x, [4], weight, None, 1e-5)
    assert mean.dtype == torch.float32
    assert_same(result, F.layer_norm(x.float(), [4], weight))
