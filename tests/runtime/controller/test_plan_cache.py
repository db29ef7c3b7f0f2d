import torch

import onemesh as om
from onemesh.runtime.controller import plan_cache
from onemesh.runtime.controller.api import current_pool


def test_plans_that_are_in_use_outlast_any_number_of_new_ones(mesh, monkeypatch):
    x, double = om.ones(6, device_mesh=mesh, placements=[om.Shard(0)]), om.compile(lambda x: x * 2)
    plans = current_pool().plans
    plans.clear()
    monkeypatch.setattr(plan_cache, "_MOST_PLANS", 16)
    for _ in range(2):
        double(x).sin()
    kept = dict(plans)
    for length in range(7, 40):
        om.ones(length, device_mesh=mesh)
        y = double(x).sin()
    assert len(plans) == 16
    graphs = [key for key in kept if not isinstance(key, tuple)]
    in_use = [key for key in kept if key in graphs or "sin" in getattr(key[0], "name", "")]
    assert len(graphs) == 1 and len(in_use) == 2
    assert all(plans[key] is kept[key] for key in in_use)
    torch.testing.assert_close(y.to_torch(), torch.full((6,), 2.0).sin())
