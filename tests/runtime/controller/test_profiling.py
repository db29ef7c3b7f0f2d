import json

import pytest
import torch

import onemesh as om


def test_a_profile_has_each_workers_times_and_a_trace(make_mesh, tmp_path):
    x = om.randn(256, 256, device_mesh=make_mesh((2,)), placements=[om.Shard(1)])
    with om.profile() as outer:
        with om.profile() as inner:
            (x @ x.t()).relu()
        x.redistribute()
    assert (inner.bytes_moved, outer.bytes_moved) == (2 * x.nbytes, 3 * x.nbytes)
    assert dict(outer.collectives) == {"all_reduce": 1, "all_gather": 1} and outer.fallbacks == []
    for row in inner.workers[:2]:
        assert row.compute > 0 and row.communication > 0 and row.peak_memory_bytes >= x.nbytes // 2
        assert row.efficiency == row.compute / (row.compute + row.communication)
    assert "efficiency" in str(outer) and f"{3 * x.nbytes:,} bytes" in str(outer)
    inner.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    products = [event for event in events if event["name"] == "aten.mm.default"]
    assert [(event["pid"], event["ph"]) for event in products] == [(0, "X"), (1, "X")]


def test_the_peak_has_a_kernels_temporaries_and_values_that_are_soon_freed():
    x = om.zeros(2, device_mesh=om.init_device_mesh("cpu", (2,)), placements=[om.Shard(0)])
    held = [worker.memory_bytes for worker in om.workers()[:2]]
    with om.profile() as outer:
        with om.profile() as first:
            om.local_map(lambda t: t + t.new_ones(1 << 20).neg().sum(), [om.Shard(0)])(x)
        with om.profile() as second:
            x[:, None].expand(2, 1 << 18).exp()
    for profile, expected in ((first, 8 << 20), (second, 1 << 20), (outer, 8 << 20)):
        for row, before in zip(profile.workers, held):
            assert row.peak_memory_bytes - before == pytest.approx(expected, rel=0.01)


def test_the_straggler_is_named():
    x = om.zeros(3, device_mesh=om.init_device_mesh("cpu", (3,)), placements=[om.Shard(0)])
    uneven = om.local_map(
        lambda t: t.new_ones(1000 if om.communicator().rank == 1 else 1, 1000), [om.Shard(0)]
    )(x)
    with om.profile() as profile:
        for _ in range(10):
            uneven @ torch.ones(1000, 1000)
    assert profile.straggler[0] == 1 and "straggler: worker 1" in str(profile)
