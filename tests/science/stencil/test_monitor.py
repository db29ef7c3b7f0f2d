import math
import time

import pytest
import torch

import onemesh as om
from onemesh.science.stencil.monitor import Term, reduce_together
from onemesh.tensors.spmd import collect
from tests.stencils import diffuse, reference

TORCHS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "min": torch.min,
    "max": torch.max,
    "norm": torch.linalg.vector_norm,
    "max_abs": lambda x: x.abs().max(),
}


@pytest.mark.parametrize("shape", [(2, 5), (700, 600)])
@pytest.mark.parametrize("offset", [-9, 9])
def test_reductions_are_torchs_on_any_layout(shape, offset, make_mesh):
    u, monitor = torch.randn(shape) + offset, om.Monitor()
    tensors = {
        "rows": om.distribute_tensor(u, make_mesh((3,)), [om.Shard(0)]),
        "copies": om.distribute_tensor(u, make_mesh((3,))),
        "elsewhere": om.distribute_tensor(u, make_mesh((2, 2)), [om.Replicate(), om.Shard(1)]),
        "plain": u,
    }
    for names in (tensors, ["elsewhere"], ["plain"]):
        monitor.update(**{f"{how} {name}": (tensors[name], how) for how in TORCHS for name in names})
        expected = {f"{how} {name}": float(TORCHS[how](u.double())) for how in TORCHS for name in names}
        assert monitor.latest() == pytest.approx(expected, rel=1e-12)


def test_nan_counts_and_pending_sums_come_through(mesh):
    u, monitor = om.tensor([1, 2, math.nan, 4], device_mesh=mesh, placements=[om.Shard(0)]), om.Monitor()
    monitor.update(top=(u, "max"), low=(u, "min"), count=(u > 1, "sum"), total=(u[:2].sum(), "max"))
    expected = {"top": math.nan, "low": math.nan, "count": 2, "total": 3}
    assert monitor.latest() == pytest.approx(expected, nan_ok=True)


def test_all_go_in_one_all_reduce():
    class Comm:
        rank, size, device, calls = 0, 1, torch.device("cpu"), 0

        def all_reduce(self, tensor):
            self.calls += 1

    terms = [(torch.tensor([-4.0, 3.0]), None, Term(how, 2, frozenset([0]))) for how in TORCHS]
    assert reduce_together(comm := Comm(), terms) == [-1, -0.5, -4, 3, 5, 4]
    assert comm.calls == 1


def test_values_lag_by_one_sample(mesh):
    u, monitor, seen, made = om.zeros(5, device_mesh=mesh), om.Monitor(every=3), [], []
    for step in range(10):
        monitor.update(step=(lambda step=step: made.append(step) or u, "max"))
        seen.append(monitor["step"])
        u.add_(1)
    assert seen == [0, 0, 0, 0, 0, 0, 3, 3, 3, 6]
    assert (made, monitor.latest()) == ([0, 3, 6, 9], {"step": 9})


def test_a_read_does_not_wait_for_the_last_sample(mesh, tmp_path):
    def wait_for_the_controller(comm):
        for _ in range(6000):
            if (tmp_path / "go").exists():
                return True
            time.sleep(0.01)

    u, monitor = om.ones(5, device_mesh=mesh), om.Monitor()
    monitor.update(total=(u, "sum"))
    monitor.latest()
    released = collect(wait_for_the_controller, mesh)
    monitor.update(total=(u + 1, "sum"))
    assert monitor["total"] == 5
    (tmp_path / "go").touch()
    assert all(released.result())
    assert monitor.latest() == {"total": 10}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda monitor: om.Monitor(every=0), "positive integer"),
        (lambda monitor: monitor["u"], "no sample yet"),
        (lambda monitor: monitor.update(u=torch.ones(2)), "a tensor and a reduction"),
        (lambda monitor: monitor.update(u=(torch.ones(2), "median")), "'median' is not one of"),
        (lambda monitor: monitor.update(u=(1.0, "max")), "real tensor"),
        (lambda monitor: monitor.update(u=(torch.ones(0), "max")), "is empty"),
        (lambda monitor: monitor.update(u=(torch.ones(1), "max")) or monitor["v"], "not among"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, KeyError), match=message):
        call(om.Monitor())


def test_solve_finds_the_straight_line_between_two_walls(make_mesh, capsys):
    boundary, start = [(0, 13), "periodic"], torch.zeros(12, 5, dtype=torch.float64)
    heat = om.stencil(diffuse, boundary=boundary)
    alone = heat.solve(start, 0.2, tolerance=1e-9, every=50)
    assert not capsys.readouterr().err
    u = om.distribute_tensor(start, make_mesh((2, 2)), [om.Shard(0), om.Shard(1)])
    shared = heat.solve(u, 0.2, tolerance=1e-9, every=50, progress=True)
    bar = capsys.readouterr().err
    assert f"{shared.steps:,} steps" in bar and "100%" in bar

    assert shared.converged and (shared.steps, shared.residual) == (alone.steps, alone.residual)
    assert torch.equal(shared.fields[0].to_torch(), alone.fields[0])
    torch.testing.assert_close(alone.fields[0], start + torch.arange(1, 13)[:, None], atol=1e-6, rtol=0)
    # It overshoots by the one batch that ran while the residual was on its way.
    assert not heat.solve(start, 0.2, tolerance=1e-9, every=50, max_steps=alone.steps - 100).converged


def test_solve_stops_at_its_limit_or_at_a_blow_up(mesh):
    start, heat = torch.rand(8, 8), om.stencil(diffuse)
    u = om.distribute_tensor(start, mesh, [om.Shard(0)])
    cut_off = heat.solve(u, 0.2, tolerance=0, every=4, max_steps=9)
    before, after = (reference(diffuse, 0, start, 0.2, steps=steps)[0] for steps in (8, 9))
    assert (cut_off.converged, cut_off.steps, cut_off.residual) == (False, 9, (after - before).abs().max())
    assert torch.equal(cut_off.fields[0].to_torch(), after)
    unstable = heat.solve(u, 5, tolerance=1e-6, every=10)
    assert not unstable.converged and not math.isfinite(unstable.residual) and unstable.steps <= 50
