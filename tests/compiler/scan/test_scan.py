"""`om.scan` against a Python loop on plain tensors."""

import itertools
import os
import random
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import onemesh as om
from onemesh.compiler.scan import repeating
from tests.compare import assert_same
from tests.stencils import reference

S, R = om.Shard, om.Replicate
LAYOUTS = [((3,), [S(0)]), ((2, 2), [S(0), S(1)]), ((2, 2), [R(), S(1)])]


def loop(step, carry, xs=None, length=None):
    carry, ys = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, carry), []
    for place in range(length or len(tree_leaves(xs)[0])):
        carry, y = step(carry, tree_map(lambda x: x if x is None else x[place].clone(), xs))  # noqa: B023
        ys.append(tree_map(lambda x: x if x is None else x.clone(), y))
    return carry, tree_map(lambda *items: None if items[0] is None else torch.stack(items), *ys)


def plain_stencil(function, boundary=0):
    def call(*args):
        outputs = reference(function, boundary, *args)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call


def wave(u, previous, c):
    return 2 * u[0, 0] - previous[0, 0] + c[0, 0] * (
        u[2, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u[0, 0]
    ), u[0, 0]


def burgers(u, nu):
    return nu * (u[1, 0] + u[-1, 0] - 2 * u[0, 0]) - u[0, 0] * (u[0, 1] - u[0, -1]) / 2


def shot(scan, stencil, u, c, xs, gain):
    advance, speed = stencil(wave, boundary=[("reflect", 0), "replicate"]), c * c / 4

    def step(fields, x):
        new, now = advance(*fields, speed)
        new[1, 2] += x[0] * gain
        new[:, 0] *= c[:, 0]
        return (new, now), {"line": new[:, 3], "row": new[1], "point": new[0, 1]}

    return scan(step, (u, torch.zeros_like(u)), xs)


def runge_kutta(scan, stencil, u, c, xs, gain):
    slope = stencil(burgers, boundary="periodic")

    def step(state, x):
        u, t = state["u"], state["t"]
        dt = 0.1 / (1 + u.abs().max())
        half = u + dt / 2 * (slope(u, gain) + c * t.sin())
        return {"u": u + dt * slope(half, x[1]), "t": t + dt}, (u.square().sum(), None, t)

    return scan(step, {"u": u, "t": torch.zeros((), dtype=u.dtype)}, xs)


def slices_in_place(scan, stencil, u, c, xs, gain):
    rows, columns = torch.tensor([0, 1, 1]), torch.tensor([2, 0, 4])

    def step(u, x):
        u[:, 1:-1] = 0.4 * (u[:, 2:] + u[:, :-2]) * gain
        u[rows, columns] += x
        u[-1] = c[0]
        return u, u[rows, columns.flip(0)]

    return scan(step, u, xs)


def shared_and_unchanged(scan, stencil, u, c, xs, gain):
    def step(state, x):
        a, b, _, same, _ = state
        new = torch.tanh(a.flip(1) * same + b.roll(1, 0) * x[0])
        return (new, new, c, same, new.T), (c[0], x)

    return scan(step, (u, u, c, c, u.T), xs)


def between_points(scan, stencil, u, c, xs, gain):
    points = torch.tensor([[[[0.3, -0.4], [-1.1, 0.9]]]], dtype=u.dtype)

    def step(u, _):
        u = torch.sin(u + c)
        return u, F.grid_sample(u[None, None], points * gain, align_corners=True).flatten()

    return scan(step, u, length=len(xs))


SCHEMES = [shot, runge_kutta, slices_in_place, shared_and_unchanged, between_points]


def outcome(scheme, scan, stencil, inputs, used=slice(None)):
    results = [x for x in tree_leaves(scheme(scan, stencil, *inputs)) if x is not None]
    if not (wanted := [x for x in inputs if x.requires_grad]):
        return results
    loss = sum((x * x.detach().cos()).sum() for x in results[used])
    return results, torch.autograd.grad(loss, wanted, materialize_grads=True) if loss.requires_grad else ()


@pytest.mark.parametrize("tracked", ["", "ucxg", "c"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_values_and_gradients_are_the_loops(scheme, tracked, make_mesh, monkeypatch):
    monkeypatch.setattr(repeating, "_FIRST_SECONDS", 1e-4)
    monkeypatch.setattr(repeating, "_SECONDS", 1e-3)
    seed = SCHEMES.index(scheme) + len(tracked)
    mesh_shape, placements = LAYOUTS[seed % 3]
    shape = (2, 9) if scheme is slices_in_place else (4, 9) if seed % 2 else (7, 5)
    sizes = {"u": shape, "c": shape, "x": (19, 3), "g": ()}
    plain = [torch.rand(s, dtype=torch.float64).requires_grad_(name in tracked) for name, s in sizes.items()]
    mesh, used = make_mesh(mesh_shape), slice(-1, None) if tracked == "c" else slice(None)
    ours = [*(om.distribute_tensor(x, mesh, placements) for x in plain[:2]), *plain[2:]]
    with om.profile() as profile:
        found = outcome(scheme, om.scan, om.stencil, ours, used)
    assert_same(found, outcome(scheme, loop, plain_stencil, plain, used))
    assert_same(ours[0], plain[0])
    assert not profile.not_captured


def test_the_commands_do_not_grow_with_the_steps_and_few_states_are_kept(make_mesh):
    u = om.rand(200, 100, device_mesh=make_mesh((2,)), placements=[S(0)])
    c = torch.full_like(u, 0.1).requires_grad_()
    with om.profile() as profile:
        om.scan(lambda fields, _: (om.stencil(wave)(*fields, c), None), (u, u), length=400)[0][
            0
        ].sum().backward()
    assert profile.commands < 200
    assert sum(worker.peak_memory_bytes for worker in profile.workers) < 110 * u.nbytes


def test_random_ops_and_a_parallel_model(make_mesh):
    mesh = make_mesh((2, 2), ["fsdp", "tp"])
    cell = om.parallelize(nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 6)), mesh)
    xs = om.randn(12, 4, 6, device_mesh=mesh, placements=[S(0), R()])

    def run(scan):
        torch.manual_seed(1)
        _, ys = scan(
            lambda h, x: (h := cell(h + x) + torch.randn_like(h), h.mean()), torch.zeros_like(xs[0]), xs
        )
        return ys, torch.autograd.grad(ys.sum(), list(cell.parameters())), torch.rand(1)

    assert_same(run(om.scan), tree_map(lambda x: x.cpu(), run(loop)))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class Reading(Doubled):
    backward = staticmethod(lambda ctx, gradient: 2 * gradient + 0 * gradient.sum().item())


def unrepeatable(c):
    count, frames, total, late = (
        [0],
        [],
        torch.zeros_like(c.detach()),
        itertools.chain([0] * 12, itertools.count()),
    )

    def counted(u, _):
        count[0] += 1
        return u + (count[0] > 12) * c, None

    return {
        "reads a value": lambda u, _: (u + c if u.sum() < 99 else -u, None),
        "Python variable": counted,
        "changes a Python": lambda u, _: (u + c, frames.append(u) or u * (len(frames) > 12)),
        "or may do so": lambda u, _: (u + c * next(late), None),
        "outside itself": lambda u, _: (u + c * (random.random() < 0.2), None),
        "not in the carry": lambda u, _: (u * c + total.add_(1), None),
        "on the controller": lambda u, _: (u * c + torch.rand(6), None),
        "cannot follow": lambda u, _: (u + Doubled.apply(c), None),
        "backward pass": lambda u, _: (Reading.apply(u) * c, u),
        "in shape": lambda u, _: (torch.cat([u, c]), None),
    }


@pytest.mark.parametrize("reason", unrepeatable(torch.ones(1)))
def test_a_step_that_cannot_be_repeated_runs_op_by_op(mesh, reason):
    def run(scan, c):
        random.seed(0)
        torch.manual_seed(0)
        results = scan(unrepeatable(c)[reason], c * 1, length=20)
        return results, torch.autograd.grad(results[0].sum(), c)

    plain = torch.rand(6, requires_grad=True)
    with om.profile() as profile:
        found = run(om.scan, om.distribute_tensor(plain, mesh, [S(0)]))
    assert_same(found, run(loop, plain))
    assert reason in profile.not_captured[0]


def test_python_numbers_plain_tensors_and_few_steps(mesh):
    u = om.ones(4, device_mesh=mesh, placements=[S(0)])
    with pytest.warns(RuntimeWarning, match="Python value that changes"):
        (_, count), ys = om.scan(lambda s, _: ((s[0], s[1] + 1), s[1]), (u, 0), length=120)
    assert (count, ys.tolist()) == (120, list(range(120)))
    for carry, length in itertools.product([u, torch.ones(4)], [0, 1, 2, 3, 9]):
        (last, _), ys = om.scan(
            lambda s, x: ((s[0] + x, "name"), (s[0], 7)), (carry, "name"), torch.ones(length)
        )
        assert (last.tolist(), ys[0].shape, ys[1].tolist()) == ([1 + length] * 4, (length, 4), [7] * length)


def test_second_derivatives_and_a_compiled_step(mesh):
    def run(scan, c, compile=lambda step: step):
        last, _ = scan(compile(lambda u, _: (torch.sin(u) * c, None)), c * 1, length=9)
        (first,) = torch.autograd.grad(last.sum(), c, create_graph=True)
        return first, torch.autograd.grad(first.sum(), c)

    plain = torch.rand(5, dtype=torch.float64, requires_grad=True)
    assert_same(run(om.scan, om.distribute_tensor(plain, mesh, [S(0)]), om.compile), run(loop, plain))


def test_a_tensor_that_has_changed_since_is_refused(mesh):
    c, u = om.rand(4, device_mesh=mesh), om.rand(4, device_mesh=mesh, requires_grad=True)
    last, _ = om.scan(lambda u, _: (u * c, None), u, length=9)
    c += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        last.sum().backward()


def test_a_failure_on_one_worker_in_a_late_step_leaves_none_waiting(mesh):
    u, shift = om.rand(9, 4, device_mesh=mesh, placements=[S(0)]), om.stencil(lambda u: u[1, 0])
    xs = torch.zeros(40, 9, 1, dtype=torch.int64)
    xs[30, 8] = 4

    def step(u, x):
        return shift(u) + u.gather(1, x) / u.sum(), None

    with pytest.raises(om.WorkerError, match=r"(?s)test_scan.py.*out of bounds"):
        om.scan(step, u, om.distribute_tensor(xs, mesh, [S(1)]))[0].to_torch()
    assert om.scan(step, u, xs[:30])[0].isfinite().all()


def test_ctrl_c_stops_the_workers_too(make_mesh):
    u = om.ones(4, device_mesh=make_mesh((2,)), placements=[S(0)])
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        om.scan(lambda u, _: (u + 1, None), u, length=10**10)
    assert u.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs xs, or else a length"),
        ({"xs": torch.ones(3), "length": 4}, "must agree"),
        ({"xs": [1, 2]}, "must be a tensor"),
        ({"length": 2.0}, "must be an integer"),
        ({"length": 2}, "must return a pair"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        om.scan(lambda u, _: u, torch.ones(2), **arguments)
