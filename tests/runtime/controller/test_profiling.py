import json

import pytest
import torch

import onemesh as om
from onemesh.runtime.controller.findings import costs_of, finding
from onemesh.runtime.protocol.commands import Event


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


def test_a_loop_of_tiny_ops_is_the_controllers_fault():
    x = om.ones(4, device_mesh=om.init_device_mesh("cpu", (2,)), placements=[om.Shard(0)]) + 1
    with om.profile() as profile:
        for _ in range(2000):
            x = x + 1
    assert str(profile).startswith("The controller is the limit") and "om.compile" in profile.finding


def test_a_straggler_is_named_with_its_op_and_its_line():
    site, fast = ("/home/train.py", 12, "layers.3 (Attention)"), ("/home/train.py", 9)
    events = {
        worker: [
            Event("aten.mm", "compute", 0, 2, fast),
            Event("aten.bmm", "compute", 2, 3 + (worker == 5), site),
        ]
        for worker in (4, 5, 6)
    }
    assert finding(events, costs_of(events), 2, 0.01) == (
        "The others wait 1,000.0 ms for worker 5, most of all in aten.bmm at train.py:12 in layers.3 (Attention). "
        "That takes it 2,000.0 ms, and them 1,000.0 ms."
    )


def test_ops_and_moves_are_listed_by_module_in_both_passes():
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(8, 4))
    om.parallelize(model, om.init_device_mesh("cpu", (2,), ["fsdp"]))
    with om.profile() as profile:
        model(torch.ones(4, 8, requires_grad=True)).sum().backward()
    found = {(cost.name, cost.module) for cost in costs_of(profile._events)}
    assert {("aten.tanh.default", "0 (Tanh)"), ("aten.tanh_backward.default", "0 (Tanh)")} <= found
    assert "all-gather" in dict(found) and "memory over time" in str(profile)
