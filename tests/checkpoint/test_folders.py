"""Which files of a folder are read, and when the hub is asked."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import onemesh as om

INDEX = "model.safetensors.index.json"
SHARDS = {"weight_map": {"weight": "a.safetensors", "bias": "b.safetensors"}}


def write(folder, files):
    """A number stands for a whole layer of that value, a pair for one of its tensors, and a dict for JSON."""
    for name, content in files.items():
        if isinstance(content, dict):
            (folder / name).write_text(json.dumps(content))
        else:
            keys, value = (
                (["weight", "bias"], content) if isinstance(content, int) else (content[:1], content[1])
            )
            save_file({key: torch.full((1,), float(value)) for key in keys}, folder / name)


@pytest.mark.parametrize(
    "files",
    [
        {
            "model.safetensors": 7,
            "model.fp16.safetensors": 1,
            "consolidated.safetensors": 2,
            "config.json": {},
        },
        {"model.fp16.safetensors": 7, "pytorch_model.bin": {}},
        {"model.safetensors": 7, "model_1.safetensors": 1, "ema.safetensors": 2, "optimizer.pt": {}},
        {"model.safetensors": ("weight", 7), "head.safetensors": ("bias", 7)},
        {"diffusion_pytorch_model.safetensors": 7, "diffusion_pytorch_model.non_ema.safetensors": 1},
        {"a.safetensors": ("weight", 7), "b.safetensors": ("bias", 7), "._a.safetensors": {}},
        {INDEX: SHARDS, "a.safetensors": ("weight", 7), "b.safetensors": ("bias", 7), "old.safetensors": 1},
        {INDEX: SHARDS, "a.safetensors": 7, "b.safetensors": ("bias", 7), "model.fp16.safetensors": 1},
        {"model.safetensors.index.fp16.json": SHARDS, "a.safetensors": 7, "b.safetensors": 7},
        {INDEX: SHARDS, "model.safetensors": 7},
    ],
    ids=",".join,
)
@pytest.mark.filterwarnings("error")
def test_the_right_files_are_read(files, tmp_path):
    write(tmp_path, files)
    om.load(layer := nn.LayerNorm(1), tmp_path)
    assert layer.weight.item() == layer.bias.item() == 7


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.fp16.safetensors": 1, "model.bf16.safetensors": 1}, "several variants"),
        ({"a.safetensors": 1, "b.safetensors": 1}, "is in both"),
        ({"pytorch_model.bin": {}, "config.json": {}}, "pytorch_model.bin is a pickle"),
        ({"model_index.json": {}}, "pipeline of several models"),
        ({"adapter_model.safetensors": 1}, "only an adapter"),
        ({"model.safetensors": {}}, "is damaged"),
        ({INDEX: SHARDS, "a.safetensors": 1}, "b.safetensors', which is missing"),
        ({INDEX: SHARDS, "a.safetensors": 1, "b.safetensors": ("weight", 1)}, "says that bias is in b"),
        ({INDEX: {"weight_map": []}}, "no weight_map"),
        ({INDEX: {"weight_map": {"bias": "../a.safetensors"}}}, "outside its folder"),
    ],
)
def test_a_bad_folder_is_refused(files, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        om.load(nn.LayerNorm(1), tmp_path)


class Pretrained(nn.LayerNorm):
    from_pretrained = None


def test_a_mistyped_path_does_not_go_to_the_hub(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name, **_: asked.append(name))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for path in ("runs", "checkpoint", "runs/7", "./a/b", "a/b/c", "a/model.safetensors", tmp_path / "a"):
        with pytest.raises(FileNotFoundError):
            om.load(Pretrained(1), path)
    for state in (nn.LayerNorm(1), {"model": Pretrained(1), "step": 0}):
        with pytest.raises(FileNotFoundError):
            om.load(state, "owner/name")
    assert not asked


def test_only_what_is_read_is_downloaded(tmp_path, monkeypatch):
    files = {
        INDEX: SHARDS,
        "a.safetensors": 7,
        "b.safetensors": 7,
        "consolidated.safetensors": 1,
        "x.bin": {},
    }

    def listing(name, timeout):
        if name != "owner/name":
            raise OSError("404")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def download(name, allow_patterns):
        write(tmp_path, {file: files[file] for file in allow_patterns})
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "model_info", listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    om.load(layer := Pretrained(1), "owner/name")
    assert layer.bias.item() == 7 and len(list(tmp_path.iterdir())) == 3
    with pytest.raises(FileNotFoundError, match="the hub gave no model"):
        om.load(layer, "owner/other")
