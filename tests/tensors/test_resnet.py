"""An unchanged ResNet, split by batch and by image height."""

import copy

import pytest
import torch

import onemesh as om
from tests.compare import assert_same

transformers = pytest.importorskip("transformers")


def compare_step(model, mesh, images, dim, parallelized, tolerance):
    """Evaluate, then take a training step. Errors are measured against each tensor's largest value."""
    ours, labels = copy.deepcopy(model), torch.arange(len(images)) % 2
    if parallelized:
        om.parallelize(ours, mesh)
    split = om.distribute_tensor(images, mesh, [om.Shard(dim)])

    def step(model, images):
        with torch.no_grad():
            evaluated = model.eval()(images).logits
        output = model.train()(images, labels=labels)
        output.loss.backward()
        return [
            evaluated,
            output.logits,
            output.loss,
            *(p.grad for p in model.parameters()),
            *model.buffers(),
        ]

    splits = []
    ours.resnet.embedder.register_forward_hook(lambda module, args, result: splits.append(result.placements))
    with om.strict():
        results = step(ours, split)
    assert splits == [(om.Shard(dim),)] * 2
    for result, expected in zip(results, step(copy.deepcopy(model), images), strict=True):
        assert_same(result, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("parallelized", [False, True])
@pytest.mark.parametrize("dim", [0, 2])
def test_a_small_resnet(make_mesh, dim, parallelized):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8, 16, 16], depths=[1, 2, 1, 1])
    model = transformers.ResNetForImageClassification(config).double()
    images = torch.randn(4, 3, 29, 40, dtype=torch.float64)
    if parallelized and dim:
        images = images.to(memory_format=torch.channels_last)
    compare_step(model, make_mesh((3,), ["dp"]), images, dim, parallelized, 1e-9)


@pytest.mark.hub
@pytest.mark.timeout(900)
@pytest.mark.parametrize("parallelized", [False, True])
@pytest.mark.parametrize("dim", [0, 2])
def test_resnet_50(make_mesh, dim, parallelized):
    # In float32 a rounding error flips a few of the millions of ReLUs, which would hide a small fault.
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").double()
    images = torch.randn(2, 3, 224, 224, dtype=torch.float64)
    compare_step(model, make_mesh((2,), ["dp"]), images, dim, parallelized, 1e-8)
