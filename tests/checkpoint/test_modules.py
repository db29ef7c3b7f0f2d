"""`om.load` does to a module what `load_state_dict` does, or else nothing."""

import copy
import json
import shutil
import zlib

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import onemesh as om
from onemesh.checkpoint import transaction
from tests.compare import assert_same


def transposed():
    def flip(module, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"].t().contiguous()

    layer = nn.Linear(5, 2)
    layer.register_state_dict_post_hook(lambda *arguments: flip(*arguments))
    layer.register_load_state_dict_pre_hook(flip)
    return layer


def derived():
    def refresh(module, keys):
        module.total = round(module.weight.sum().item(), 4)
        module.bias.data.mul_(2)

    layer = nn.Linear(5, 2)
    layer.register_load_state_dict_post_hook(refresh)
    return layer


def observer(trained=False):
    module = PerChannelMinMaxObserver(1)
    module(torch.randn(3, 4 * trained))
    return module


class Growing(nn.Module):
    def __init__(self, size=0):
        super().__init__()
        self.register_buffer("memory", torch.randn(size, 2))
        self.register_buffer("mean", torch.randn(2) if size else None)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.memory, self.mean = torch.empty_like(state[prefix + "memory"]), state[prefix + "mean"]
        super()._load_from_state_dict(state, prefix, *rest)


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Counting(nn.Linear):
    def __init__(self, count=0):
        super().__init__(2, 2)
        self.notes = {"count": count, "sample": torch.randn(count)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes.update(state)


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(5, 2)

    def _load_from_state_dict(self, state, prefix, *rest):
        for name in ("weight", "bias"):
            state[f"{prefix}inner.{name}"] = state.pop(prefix + name)
        super()._load_from_state_dict(state, prefix, *rest)


def only_bias():
    layer = nn.Linear(5, 2)
    layer.register_state_dict_post_hook(lambda module, state, prefix, _: state.__delitem__(prefix + "weight"))
    return layer


def pair(tied=False):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    layers[1].weight = layers[0 if tied else 1].weight
    return layers


def same(build):
    return build, build


# What is saved, and what it is loaded into.
HABITS = {
    "transposing hooks": same(transposed),
    "a hook that reads and writes": same(derived),
    "resized in place": (lambda: observer(True), observer),
    "buffers replaced": (lambda: Growing(5), Growing),
    "an old version": (lambda: nn.Linear(5, 2), lambda: Versioned(5, 2)),
    "this version": same(lambda: Versioned(5, 2)),
    "old names": (lambda: nn.Linear(5, 2), Renamed),
    "weight norm": same(lambda: parametrizations.weight_norm(nn.Linear(5, 2))),
    "spectral norm": same(lambda: parametrizations.spectral_norm(nn.Linear(5, 2))),
    "checkpoint wrapper": (pair, lambda: checkpoint_wrapper(pair())),
    "batch norm": same(lambda: nn.BatchNorm1d(2)),
    "channels last": same(lambda: nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)),
    "tied": same(lambda: pair(tied=True)),
    "two into a tied one": (pair, lambda: pair(tied=True)),
    "extra state": (lambda: Counting(3), Counting),
}


def built(side, names=HABITS):
    torch.manual_seed(side)
    return nn.ModuleDict({name: HABITS[name][side]() for name in names})


def contents(model):
    return {
        **dict(model.named_parameters()),
        **dict(model.named_buffers()),
        **{f"{name}.notes": getattr(m, "notes", 0) for name, m in model.named_modules()},
        **{f"{name}.total": getattr(m, "total", 0) for name, m in model.named_modules()},
    }


def assert_same_contents(ours, expected):
    ours, expected = contents(ours), contents(expected)
    assert_same([ours[name] for name in expected], list(expected.values()))
    assert ours.keys() == expected.keys()


def spread(model, make_mesh):
    """A module at a time: what is tested is not how `parallelize` treats a wrapper."""
    for part in model.values():
        om.parallelize(getattr(part, "_checkpoint_wrapped_module", part), make_mesh((3,), ["fsdp"]))
    return model


@pytest.mark.parametrize("write", [om.save, om.export])
def test_a_load_is_what_load_state_dict_does(write, make_mesh, tmp_path):
    names = [name for name in HABITS if write is om.save or name != "extra state"]
    saved, expected = built(0, names), built(1, names)
    expected.load_state_dict(saved.state_dict())
    write({"model": saved}, tmp_path / "saved")
    ours, plain = spread(built(1, names), make_mesh), built(1, names)
    before = [(id(p), p.placements, p.stride()) for p in ours.parameters()]
    for model in (ours, plain):
        om.load({"model": model}, tmp_path / "saved")
    (shutil.rmtree if write is om.save else type(tmp_path).unlink)(tmp_path / "saved")
    for model in (ours, plain):
        assert_same_contents(model, expected)
    assert [(id(p), p.placements, p.stride()) for p in ours.parameters()] == before
    assert all(isinstance(buffer, om.Tensor) for buffer in ours.buffers())


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_hook_that_raises_leaves_everything_as_it_was(error, make_mesh, tmp_path):
    def state_of(model, step):
        optimizer = torch.optim.SGD(model["tied"].parameters(), lr=step, momentum=0.5)
        optimizer.state[model["tied"][0].bias]["momentum_buffer"] = torch.full((4,), float(step))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, step)
        return {"step": step, "optimizer": optimizer, "schedule": schedule, "model": model, "last": nn.ReLU()}

    def fail(*arguments):
        raise error

    om.save(state_of(built(0), 1), tmp_path)
    for model in (spread(built(1), make_mesh), built(1)):
        state = state_of(model, 2)
        state["last"].register_load_state_dict_pre_hook(fail)
        expected = copy.deepcopy([state[name].state_dict() for name in ("optimizer", "schedule")])
        with pytest.raises(error):
            om.load(state, tmp_path)
        assert_same_contents(model, built(1))
        assert state["step"] == 2 and state["schedule"].state_dict() == expected[1]
        assert_same(state["optimizer"].state_dict(), expected[0])


def test_a_file_that_the_workers_cannot_read_changes_nothing(make_mesh, tmp_path):
    om.export(nn.Linear(5, 2), path := tmp_path / "a.safetensors")
    ours = om.parallelize(copy.deepcopy(expected := nn.Linear(5, 2)), make_mesh((3,), ["fsdp"]))
    ours.register_load_state_dict_post_hook(lambda *_: path.unlink())
    with pytest.raises(om.WorkerError):
        om.load(ours, path)
    assert_same_contents(ours, expected)


def test_a_module_may_leave_tensors_out_of_its_state(make_mesh, tmp_path):
    om.save({"model": (saved := only_bias())}, tmp_path)
    ours = om.parallelize(only_bias(), make_mesh((3,), ["fsdp"]))
    weight = ours.weight.to_torch()
    om.load({"model": ours}, tmp_path)
    assert_same([ours.weight, ours.bias], [weight, saved.bias])


def test_a_checkpoint_without_versions_is_of_the_present_ones(tmp_path):
    om.save({"model": (saved := Versioned(5, 2))}, tmp_path)
    document = json.loads((tmp_path / "index.json").read_text())
    del document["state"]["dict"][0][1]["metadata"]
    content = {key: document[key] for key in ("state", "random", "tensors", "files")}
    document["crc32"] = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    (tmp_path / "index.json").write_text(json.dumps(document))
    om.load({"model": (ours := Versioned(5, 2))}, tmp_path)
    assert_same(ours.weight, saved.weight)


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_either_name_of_a_tied_weight_is_enough(name, make_mesh, tmp_path):
    tensors = {
        name: torch.randn(4, 4),
        "0.bias": torch.ones(4),
        "1.bias": torch.ones(4),
        "more": torch.ones(1),
    }
    save_file(tensors, tmp_path / "a.safetensors")
    ours = om.parallelize(pair(tied=True), make_mesh((3,), ["dp"]))
    with pytest.warns(UserWarning, match="nothing took more"):
        om.load(ours, tmp_path)
    assert ours[0].weight is ours[1].weight
    assert_same(ours[0].weight, tensors[name])


def test_the_workers_never_hold_the_model_twice(make_mesh, tmp_path, monkeypatch):
    def build():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))

    monkeypatch.setattr(transaction, "_TRIAL_BYTES", 1)
    om.export(saved := build(), tmp_path / "a.safetensors")
    ours = om.parallelize(build(), make_mesh((2,), ["fsdp"]))
    ours.register_load_state_dict_post_hook(lambda module, _: module[0].weight.sum().item() and None)
    om.synchronize()
    held = om.workers()[0].memory_bytes
    with om.profile() as profile:
        om.load(ours, tmp_path)
    assert profile.workers[0].peak_memory_bytes - held < 4 * 256 * 256 * 4
    assert_same_contents(ours, saved)
