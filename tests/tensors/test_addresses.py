"""What `data_ptr` and `untyped_storage` cost the controller, and what is found there."""

import ctypes
import errno
import tempfile

import pytest
import safetensors.torch
import torch
from safetensors.torch import storage_ptr

import onemesh as om
from onemesh.tensors import memory
from tests.compare import assert_same
from tests.parallel import models


def read(address, like):
    return torch.frombuffer(bytearray(ctypes.string_at(address, like.nbytes)), dtype=like.dtype)


def resident_bytes_at(address):
    with open("/proc/self/smaps") as file:
        mapping = file.read().partition(f"\n{address:x}-")[2]
    return int(mapping.partition("Rss:")[2].split()[0]) * 1024


@pytest.fixture
def fills(monkeypatch):
    """The size of each copy that is made for an address."""
    sizes, usual = [], memory._Copy.fill
    monkeypatch.setattr(memory._Copy, "fill", lambda copy, x: (sizes.append(x.nbytes()), usual(copy, x)))
    return sizes


@pytest.mark.parametrize("size", [0, 5, 100_001])
def test_an_address_that_was_only_compared_is_filled_for_a_reader(size, mesh, fills):
    x = om.arange(size, device_mesh=mesh, placements=[om.Shard(0)])
    address = storage_ptr(x)
    assert not fills and address == x.untyped_storage().data_ptr()
    for step in range(2 * bool(size)):
        assert x.detach().data_ptr() == address
        assert_same(read(address, x), torch.arange(size) + step)
        x += 1
    with pytest.raises(RuntimeError, match="read-only"):
        x.untyped_storage().fill_(0)


def test_a_large_copy_takes_no_memory_until_it_is_read(mesh):
    x = om.ones(1 << 20, device_mesh=mesh, placements=[om.Shard(0)])
    assert resident_bytes_at(x.data_ptr()) == 0
    storage = x.untyped_storage()
    del x
    assert torch.empty(0).set_(storage).sum() == 1 << 20


def test_a_copy_stays_in_memory_if_the_disk_is_full(mesh, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    x = om.arange(100_000, device_mesh=mesh, placements=[om.Shard(0)])
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert_same(read(x.data_ptr(), x), torch.arange(100_000))


def test_saving_leaves_no_copy_and_finds_tied_weights(make_mesh, tmp_path, fills):
    model = models.llama()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    om.parallelize(model, make_mesh((2,), ["fsdp"]))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    safetensors.torch.save_model(model, tmp_path / "whole")
    torch.save(model.state_dict(), tmp_path / "pickled")
    shards = [safetensors.torch.load_file(path) for path in tmp_path.glob("*.safetensors")]
    assert len(shards) > 1 and not fills
    for files in (shards, [safetensors.torch.load_file(tmp_path / "whole")]):
        saved = {name: tensor for file in files for name, tensor in file.items()}
        assert len(saved) == len(expected) - 1
        assert_same(saved, {name: expected[name] for name in saved}, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file(model.state_dict(), tmp_path / "tied")
