import collections
import copy
import json
import os
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import onemesh as om
from onemesh.checkpoint import index
from tests.compare import assert_same
from tests.parallel.models import gpt2, mesh_of, text_batch


def run_of(mesh):
    model = gpt2() if mesh is None else om.parallelize(gpt2(), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}


def advance(run, steps):
    losses = []
    for _ in range(steps):
        losses.append(run["model"](**text_batch()).loss)
        losses[-1].backward()
        for name in ("optimizer", "schedule"):
            run[name].step()
        run["optimizer"].zero_grad()
        run["step"] += 1
    return losses


@pytest.mark.parametrize(("before", "after"), [("dp=2", "tp=3"), ("pp=2,tp=2", "fsdp=3")])
def test_a_resumed_run_goes_on_as_an_unbroken_one(before, after, make_mesh, tmp_path):
    first = run_of(mesh_of(make_mesh, before))
    advance(first, 2)
    om.save(first, tmp_path)
    expected = advance(first, 3)
    second = run_of(mesh_of(make_mesh, after))
    om.load(second, tmp_path)
    assert_same(advance(second, 3), expected, rtol=1e-4, atol=0)
    assert second["step"] == 5 and second["schedule"].get_last_lr() == first["schedule"].get_last_lr()


def test_between_plain_and_distributed(make_mesh, tmp_path):
    plain, ours, again = run_of(None), run_of(make_mesh((2,), ["fsdp"])), run_of(None)
    advance(plain, 1)
    om.save(plain, tmp_path)
    om.load(ours, tmp_path)
    om.save(ours, tmp_path)
    om.load(again, tmp_path)
    for name in ("model", "optimizer"):
        assert_same(again[name].state_dict(), plain[name].state_dict(), rtol=0, atol=0)
    assert len(os.listdir(tmp_path)) == 2


def test_every_kind_of_value(mesh, make_mesh, tmp_path):
    values = {
        "a": [1, 2.5, None, "é", float("inf")],
        3: (True, b"x", 1j, {4}),
        "c": collections.Counter("aab"),
    }
    tensors = [torch.randn(2, 5).to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex128)]
    tensors += [torch.empty(0, 2), torch.randn(4, 3).t()]
    ours = [om.distribute_tensor(tensor, mesh, [om.Shard(0)]) for tensor in tensors]
    om.save({"values": values, "ours": ours, "total": ours[4].sum(), "array": np.arange(3)}, tmp_path)
    expected = random.random(), np.random.rand()
    targets = [
        om.distribute_tensor(torch.zeros_like(t), make_mesh((2, 2)), [om.Shard(1), om.Shard(0)])
        for t in tensors
    ]
    state = {"values": None, "ours": targets, "total": torch.zeros(()), "array": None}
    om.load(state, tmp_path)
    assert state["values"] == values and state["array"].tolist() == [0, 1, 2]
    assert_same([targets, state["total"]], [tensors, tensors[4].sum()])
    assert (random.random(), np.random.rand()) == expected


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "flipped": (lambda piece, _: flip(piece), r"damaged.*worker-1"),
    "cut off": (lambda piece, _: piece.write_bytes(piece.read_bytes()[:-4]), r"damaged.*worker-1"),
    "missing": (lambda piece, _: piece.unlink(), r"worker-1.*missing"),
    "no JSON": (lambda _, index: index.write_text("{"), r"index.json is damaged"),
    "edited": (lambda _, index: rewrite(index, files={}), r"index.json is damaged"),
    "newer": (lambda _, index: rewrite(index, version=2), r"version 2, which is newer"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_before_anything_changes(name, mesh, tmp_path):
    om.save({"step": 7, "x": om.ones(6, device_mesh=mesh, placements=[om.Shard(0)])}, tmp_path)
    DAMAGE[name][0](next(tmp_path.glob("*/*worker-1*")), tmp_path / "index.json")
    state = {"step": 0, "x": om.zeros(6, device_mesh=mesh)}
    with pytest.raises(ValueError, match=DAMAGE[name][1]):
        om.load(state, tmp_path)
    assert state["step"] == 0 and not state["x"].any()


def test_a_mismatch_is_refused_by_name(mesh, tmp_path):
    layer = nn.Linear(2, 3)
    om.save({"x": torch.ones(2), "layer": layer, "optimizer": torch.optim.SGD(layer.parameters())}, tmp_path)
    x = om.zeros(2, device_mesh=mesh)
    for rest, message in [
        ({"layer": nn.Linear(2, 4)}, r"layer.weight is \(4, 2\)"),
        ({"layer": nn.Linear(2, 3).double()}, "float64"),
        ({"layer": nn.Linear(2, 3, bias=False)}, "layer.bias was saved"),
        ({"optimizer": torch.optim.Adam(layer.parameters())}, "saved as SGD"),
        ({"epoch": 0}, "epoch was not saved"),
    ]:
        with pytest.raises(ValueError, match=message):
            om.load({"x": x, **rest}, tmp_path)
    assert not x.any()
    with pytest.raises(FileNotFoundError):
        om.load({"x": x}, tmp_path / "other")


@pytest.mark.parametrize("point", ["sync", "replace"])
def test_a_save_that_stops_leaves_the_last_checkpoint(point, mesh, tmp_path, monkeypatch):
    x = om.ones(4, device_mesh=mesh, placements=[om.Shard(0)])
    om.save({"x": x}, tmp_path)

    def stop(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(index if point == "sync" else os, point, stop)
        om.save({"x": x + 1}, tmp_path)
    with pytest.raises(TypeError, match="f is a builtin"):
        om.save({"x": x + 2, "f": print}, tmp_path)
    om.load({"x": x.zero_()}, tmp_path)
    assert x.tolist() == [1] * 4


def test_a_failed_tensor_is_not_saved_and_is_healed_by_loading(tmp_path):
    mesh = om.init_device_mesh("cpu", (2,))
    x = om.arange(4, device_mesh=mesh, placements=[om.Shard(0)])
    om.save({"x": x}, tmp_path)
    x.floor_divide_(x.clone())
    with pytest.raises(om.WorkerError, match="ZeroDivision"):
        om.save({"x": x}, tmp_path)
    om.load({"x": x}, tmp_path)
    assert x.tolist() == [0, 1, 2, 3]


def test_export_and_a_meta_model_read_from_ordinary_files(make_mesh, tmp_path):
    model, batch = gpt2().eval(), text_batch()
    om.export(
        om.parallelize(copy.deepcopy(model), make_mesh((2, 2), ["fsdp", "tp"])), tmp_path / "all.safetensors"
    )
    exported = load_file(tmp_path / "all.safetensors")
    assert_same(
        [exported[name] for name in model.state_dict()], list(model.state_dict().values()), rtol=0, atol=0
    )
    model.transformer.save_pretrained(tmp_path / "headless", max_shard_size="20KB")
    for path in ("all.safetensors", "headless"):
        with torch.device("meta"):
            ours = gpt2().eval()
        om.load(om.parallelize(ours, make_mesh((3,), ["tp"])), tmp_path / path)
        assert_same(ours(**batch).loss, model(**batch).loss)
    save_file({"other": torch.ones(1)}, tmp_path / "all.safetensors")
    with pytest.raises(ValueError, match=r"has no transformer\.wte\.weight"):
        om.load(ours, tmp_path / "all.safetensors")


def test_a_checkpoint_can_be_moved(mesh, tmp_path):
    om.save({"x": om.ones(4, device_mesh=mesh, placements=[om.Shard(0)])}, tmp_path / "a")
    shutil.move(tmp_path / "a", tmp_path / "b")
    om.load(state := {"x": None}, tmp_path / "b")
    assert state["x"].tolist() == [1] * 4
