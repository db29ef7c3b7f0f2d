"""Saving in the background, failed saves, and values that must come back as they were."""

import collections
import errno
import os
import resource

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import onemesh as om
from tests.compare import assert_same

Best = collections.namedtuple("Best", "step loss")


def test_a_save_in_the_background_holds_the_state_as_it_was_at_the_call(mesh, tmp_path):
    state = {
        "x": om.arange(1e6, device_mesh=mesh, placements=[om.Shard(0)]),
        "plain": torch.ones(2),
        "log": [1],
    }
    futures = []
    for _ in range(2):
        futures.append(om.save(state, tmp_path, background=True))
        state["x"] += 1
        state["plain"] += 1
        state["log"].append(2)
    om.load(state, tmp_path)
    assert [future.result(0) for future in futures] == [None, None] and len(os.listdir(tmp_path)) == 2
    assert_same(state, {"x": torch.arange(1e6) + 1, "plain": torch.full((2,), 2.0), "log": [1, 2]})


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("large", [torch.ones(100_000), [0.5] * 100_000])
def test_a_save_that_finds_no_room_says_so_and_leaves_only_the_last_one(tmp_path, background, large):
    om.save({"x": 1}, tmp_path)
    (tmp_path / f"pieces-{'0' * 16}").mkdir()  # as a killed save leaves it
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="the last one stays") as raised:
            om.save({"x": 2, "large": large}, tmp_path, background=background).result()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    om.load(state := {"x": 0}, tmp_path)
    assert (raised.value.errno, state, len(os.listdir(tmp_path))) == (errno.EFBIG, {"x": 1}, 2)


def test_files_follow_the_umask_and_a_tilde_is_the_home_folder(mesh, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    state, before = {"x": om.ones(4, device_mesh=mesh)}, os.umask(0o027)
    try:
        om.save(state, "~/run")
        om.export(state, "~/x.safetensors")
    finally:
        os.umask(before)
    om.load(state, "~/run")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.*")} == {0o640}


def test_values_come_back_with_their_signs_and_classes(tmp_path):
    z = torch.tensor([1 + 2j])
    log = collections.defaultdict(collections.Counter, a=collections.Counter("xx"))
    saved = {"a": z.imag, "b": z.conj().imag, "log": log, "all": [Best(1, np.float32(0.1))], "shape": z.shape}
    own = collections.defaultdict(collections.Counter)
    state = {"a": torch.zeros(1), "b": torch.zeros(1), "log": own, "all": [], "shape": None}
    om.save(saved, tmp_path)
    om.load(state, tmp_path)
    assert state["log"] is own and repr(state) == repr(saved)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_of_torch_save_is_refused_as_that(tmp_path, zipped):
    torch.save({"step": 1}, tmp_path / "last", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match="is a pickle"):
        om.load({"step": 0}, tmp_path / "last")


def test_export_fetches_a_block_at_a_time(make_mesh, tmp_path, monkeypatch):
    monkeypatch.setattr("onemesh.checkpoint.ordinary._BLOCK_BYTES", 100)
    fetched, fetch, plain = [], om.Tensor.to_torch, torch.randn(3, 50, 7)
    monkeypatch.setattr(om.Tensor, "to_torch", lambda x: fetched.append(x.nbytes) or fetch(x))
    x = om.distribute_tensor(plain, make_mesh((2, 2)), [om.Shard(0), om.Shard(2)])
    om.export({"x": x, "turned": x.mT}, tmp_path / "a.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), {"x": plain, "turned": plain.mT})
    assert max(fetched) <= 100
