"""No failure is lost, and none spreads."""

import contextlib
import itertools
import random
import subprocess
import sys

import pytest
import torch

import onemesh as om
from tests.compare import assert_same
from tests.processes import PATIENCE

SCALE = {"by": 2}


@pytest.fixture(autouse=True)
def _nothing_unread():
    with contextlib.suppress(om.WorkerError, om.WorkerLost):
        om.synchronize()


def failed(mesh):
    return om.ones(4, 3, device_mesh=mesh)[om.tensor([0, 1, 9], device_mesh=mesh, placements=[om.Shard(0)])]


def test_synchronize_names_every_failure_that_nobody_has_read(mesh):
    read, _ = [failed(mesh) for _ in range(2)]
    with pytest.raises(om.WorkerError):
        read.tolist()
    2 // om.zeros(2, dtype=torch.int64, device_mesh=mesh)
    with pytest.raises(om.WorkerError, match=r"(?s)index.*failed too.*div"):
        om.synchronize()
    om.synchronize()


def test_a_script_whose_failures_nobody_reads_says_so_and_fails():
    script = "import torch, onemesh as om; om.ones(2, device_mesh=om.init_device_mesh('cpu', (1,)))[torch.tensor([5])]"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and "out of bounds" in done.stderr


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x: x.zero_(),
        lambda x: x.data.copy_(torch.zeros(3)),
        lambda x: x.view(-1).fill_(0),
        lambda x: torch._foreach_zero_([x]),
        lambda x: torch.mul(om.ones(3, 3, device_mesh=x.device_mesh), 0, out=x),
    ],
)
def test_overwriting_all_of_a_failed_tensor_heals_it(make_mesh, overwrite):
    x = failed(make_mesh((3,)))
    with pytest.raises(om.WorkerError):
        x.tolist()
    overwrite(x)
    assert x.tolist() == [[0] * 3] * 3


def test_a_write_that_is_partial_or_refused_does_not(mesh):
    x = failed(mesh)
    x[:, 1:] = 0
    with pytest.raises(RuntimeError, match=r"size|shape|broadcast"):
        x.copy_(torch.zeros(5))
    with pytest.raises(om.WorkerError):
        x.tolist()


@pytest.mark.parametrize("update", [lambda w: w.add_(1), lambda w: w[1:].mul_(torch.full((4,), 1.01))])
def test_after_ctrl_c_in_an_update_a_model_uses_the_weight_that_it_shows(update):
    model = om.parallelize(torch.nn.Linear(4, 8, bias=False), om.init_device_mesh("cpu", (2,), ["dp"]))
    model.requires_grad_(False)
    update(model.weight)
    for point in range(0, 150, 2):
        model(torch.eye(4))
        calls = itertools.count()

        def interrupt(frame, event, arg, point=point, calls=calls):
            if frame.f_code.co_name != "__del__" and next(calls) == point:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.settrace(interrupt)
                update(model.weight)
            finally:
                sys.settrace(None)
        assert_same(model(torch.eye(4)), model.weight.to_torch().t())


def custom(name, function):
    op = torch.library.custom_op(
        f"onemesh_failures::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


@pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")
def test_a_custom_op_runs_its_devices_kernel_with_its_present_surroundings(monkeypatch):
    op, x = custom("scaled", lambda x: x * 0), om.ones(2, device_mesh=om.init_device_mesh("cpu", (2,)))
    assert op(x).tolist() == [0, 0]
    op.register_kernel("cpu", lambda x: x * SCALE["by"])
    compiled = om.compile(lambda x: op(x + 1))
    for scale in (2, 5):
        monkeypatch.setitem(SCALE, "by", scale)
        assert op(x).tolist() == [scale] * 2 and compiled(x).tolist() == [2 * scale] * 2


@pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")
@pytest.mark.parametrize("name", ["torch", "python"])
def test_a_random_custom_op_follows_the_seed_on_every_replica(name):
    draw = {"torch": lambda x: x + torch.rand(x.shape), "python": lambda x: x + random.random()}[name]
    op, mesh = custom(f"noisy_{name}", draw), om.init_device_mesh("cpu", (2,))
    om.register_rule(op, "i->i")
    x, found = om.zeros(6, device_mesh=mesh, placements=[om.Shard(0)]), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append((y := op(x)).tolist())
        assert y.redistribute(placements=[om.Shard(0)]).tolist() == found[-1]
    assert found[0] == found[1] != found[2] != op(x).tolist()


def test_random_numbers_that_were_not_foreseen_are_an_error():
    op = custom("late", lambda x: x + torch.rand(2) if x.sum() > 0 else x.clone())
    with pytest.raises(om.WorkerError, match="nondeterministic_seeded"):
        op(om.ones(2, device_mesh=om.init_device_mesh("cpu", (2,)))).tolist()
