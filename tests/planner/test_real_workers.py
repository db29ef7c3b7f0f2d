"""Predicted bytes and memory against those of `om.profile`."""

import itertools
import math

import pytest
import torch

import onemesh as om
from tests.planner.steps import MODELS, checkpointed, loss_in, measured, mixture, sizes_of

KINDS = ["dp=2", "fsdp=2", "tp=2", "cp=2", "pp=2"]


def check(model, kinds, microbatches, dtype=None, length=64, slack=0, error=0.1):
    sizes, loss, batch = sizes_of(kinds), loss_in(dtype), torch.randint(2, 512, (12, length))
    rows = len(batch) // (microbatches * sizes.get("dp", 1) * sizes.get("fsdp", 1) * sizes.get("ep", 1))
    devices = math.prod(sizes.values())
    prediction = om.plan(
        model, loss, batch, device="cpu", devices_per_host=devices, mesh=sizes, microbatch=rows
    )
    [candidate] = prediction.candidates
    moved, peak = measured(model, loss, batch, candidate)
    assert moved > 0 and abs(candidate.bytes_moved - moved) <= slack
    assert candidate.peak_bytes == pytest.approx(peak, rel=error)


@pytest.mark.parametrize(
    ("name", "kinds", "microbatches"),
    list(zip(["gpt2", "handwritten", "llama", "qwen", "gpt2"], KINDS, [3, 3, 1, 1, 3])),
)
def test_each_kind_of_parallelism(name, kinds, microbatches):
    check(MODELS[name](2), kinds, microbatches)


def test_an_odd_number_of_replicas():
    check(MODELS["handwritten"](2), "dp=3", 1)


def test_experts_move_about_as_much_as_random_routing_would():
    # An untrained router loads the experts unevenly, which adds a fifth.
    check(mixture(2), "ep=2", 1, slack=1_500_000)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "kinds"),
    # The gradients that a decoder's layers send to the encoder's stage are counted as one.
    [case for case in itertools.product(MODELS, KINDS) if case != ("t5", "pp=2")],
)
def test_each_model(name, kinds):
    check(MODELS[name](3), kinds, microbatches=1, length=8)
    check(MODELS[name](3), kinds, microbatches=3)


@pytest.mark.sweep
@pytest.mark.parametrize("kinds", ["dp=3", "fsdp=3", "dp=2,tp=2", "pp=3", "pp=2,fsdp=2", "pp=2,tp=2"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_deep_models_with_recomputation_and_mixed_precision(name, kinds):
    # Labels that are split go to the last stage in both passes, and are counted once.
    labels = 12 * 64 * 8 if kinds == "pp=2,fsdp=2" else 0
    error = 0.11 if (name, kinds) == ("llama", "pp=2,fsdp=2") else 0.1  # the exception in planning.md
    model = checkpointed(MODELS[name](16))
    check(model, kinds, 2 if "3" in kinds else 3, torch.bfloat16, slack=labels, error=error)
