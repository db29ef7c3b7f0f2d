"""FP8 weights get their scales, and other quantized files are refused."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import onemesh as om
from tests.compare import assert_same

WEIGHT = torch.linspace(-4, 4, 80).view(10, 8).to(torch.float8_e4m3fn)


def write(folder, tensors, config):
    save_file({"weight": WEIGHT, **tensors}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


@pytest.mark.parametrize(
    ("name", "shape", "block", "config"),
    [
        ("weight_scale", (), (10, 8), None),
        ("scale_weight", (1,), (10, 8), None),
        ("weight_scale", (10,), (1, 8), None),
        ("weight_scale", (10, 1), (1, 8), {"quant_method": "compressed-tensors"}),
        ("weight_scale_inv", (5, 2), (2, 4), None),
        ("weight_scale_inv", (2, 2), (6, 6), {"quant_method": "fp8", "weight_block_size": [6, 6]}),
    ],
)
def test_scales_are_applied(name, shape, block, config, make_mesh, tmp_path):
    scale = torch.rand(shape)
    write(tmp_path, {name: scale}, config)
    factors = torch.kron(scale.view(-(-10 // block[0]), -1), torch.ones(block))[:10, :8]
    for layer in (
        om.parallelize(nn.Linear(8, 10, False), make_mesh((3,), ["fsdp"])),
        nn.Linear(8, 10, False),
    ):
        om.load(layer, tmp_path)
        assert_same(layer.weight.detach(), WEIGHT.float() * factors)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"weight_scale_inv": torch.ones(2, 2)}, None, "which scale is for which block"),
        ({"weight_scale": torch.ones(10, 1, dtype=torch.uint8)}, None, "torch.uint8"),
        ({"qscale_weight": torch.ones(1)}, None, "quantized with qscale_weight"),
        ({"weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)}, None, "weight_zero_point"),
        ({"weight": WEIGHT.view(torch.int8), "SCB": torch.ones(10)}, None, "if it is quantized"),
        ({}, {"quant_method": "fp8"}, "scales are missing"),
        ({}, {"quant_method": "gptq"}, "quantized with gptq"),
    ],
)
def test_what_cannot_be_undone_is_refused(tensors, config, message, tmp_path):
    write(tmp_path, tensors, config)
    with pytest.raises(ValueError, match=message):
        om.load(nn.Linear(8, 10, False), tmp_path)


def test_a_module_with_scales_of_its_own_takes_the_file_as_it_is(tmp_path):
    write(tmp_path, {"weight_scale": torch.tensor(3.0)}, {"quant_method": "fp8"})
    layer = nn.Module()
    layer.weight, layer.weight_scale = nn.Buffer(torch.zeros_like(WEIGHT)), nn.Buffer(torch.ones(()))
    om.load(layer, tmp_path)
    assert layer.weight_scale == 3 and torch.equal(layer.weight.float(), WEIGHT.float())
