import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import onemesh as om
from tests.stencils import diffuse, random_boundary, random_stencil, reference, wave

S, R = om.Shard, om.Replicate
LAYOUTS = [
    ((1,), [S(0)]),
    ((3,), [S(0)]),
    ((3,), [S(-1)]),
    ((2,), [R()]),
    ((2, 2), [S(0), S(-1)]),
    ((2, 2), [S(-1), S(0)]),
    ((2, 2), [R(), S(0)]),
]


def line(values, mesh):
    return om.tensor(list(values), dtype=torch.float64, device_mesh=mesh, placements=[S(0)])


def test_corners_come_from_diagonal_neighbours(make_mesh):
    u = torch.zeros(4, 4)
    u[1, 1] = 1
    box = om.stencil(lambda u: sum(u[i, j] for i in (-1, 0, 1) for j in (-1, 0, 1)))
    result = box(om.distribute_tensor(u, make_mesh((2, 2)), [S(0), S(1)]))
    assert result.tolist() == [[1, 1, 1, 0]] * 3 + [[0] * 4]


def test_both_neighbours_may_be_one_worker(make_mesh):
    left, right = om.stencil(lambda u: (u[-1], u[1]), boundary="periodic")(line(range(8), make_mesh((2,))))
    assert left.tolist() == [7, 0, 1, 2, 3, 4, 5, 6]
    assert right.tolist() == [1, 2, 3, 4, 5, 6, 7, 0]


def test_a_worker_may_be_its_own_neighbour(make_mesh):
    u = line([3, 4, 5, 6], make_mesh((1,)))
    left, right = om.stencil(lambda u: (u[-2], u[2]), boundary="periodic")(u)
    assert left.tolist() + right.tolist() == [5, 6, 3, 4, 5, 6, 3, 4]


def test_a_halo_may_be_wider_than_a_shard(make_mesh):
    total = om.stencil(lambda u: sum(u[i] for i in range(-4, 5)))
    assert total(line(range(10), make_mesh((5,)))).tolist() == [10, 15, 21, 28, 36, 45, 44, 42, 39, 35]


def test_a_worker_may_be_empty(make_mesh):
    u = line(range(6), make_mesh((7,))).requires_grad_()
    result = om.stencil(lambda u: u[-1] + u[0] + u[1])(u)
    assert result.tolist() == [1, 3, 6, 9, 12, 9]
    result.sum().backward()
    assert u.grad.tolist() == [2, 3, 3, 3, 3, 2]


def test_an_input_may_be_overwritten_at_once(mesh):
    u = om.ones(9, device_mesh=mesh, placements=[S(0)])
    ghosts = om.stencil(lambda u: (u[-3] + u[3]) / 2, boundary="periodic")
    first = ghosts(u)
    u.fill_(2)
    assert (first.tolist(), ghosts(u).tolist()) == ([1] * 9, [2] * 9)


@pytest.mark.parametrize("seed", range(100, 103))
def test_random_stencils_give_torchs_bits_on_every_layout(seed, make_mesh):
    rng, ndim = random.Random(seed), 1 + seed % 3
    function, boundary = random_stencil(rng, ndim), random_boundary(rng, ndim)
    shape, dtype = [rng.randint(3, 14) for _ in range(ndim)], rng.choice([torch.float32, torch.float64])
    fields = [torch.randn(shape, dtype=dtype) for _ in range(3)]
    expected = reference(function, boundary, *fields, steps=5)
    for mesh_shape, placements in LAYOUTS:
        pieces = [om.distribute_tensor(field, make_mesh(mesh_shape), placements) for field in fields]
        depths = {"halo_depth": rng.choice([None, 1, 3]), "steps_per_pass": rng.choice([None, 1, 2])}
        outputs = om.stencil(function, boundary=boundary).iterate(*pieces, steps=5, **depths)
        for output, value in zip(outputs, expected, strict=True):
            assert torch.equal(output.to_torch(), value), (mesh_shape, placements, depths)
            assert (output.placements, output.local_shapes) == (pieces[0].placements, pieces[0].local_shapes)
        assert all(torch.equal(piece.to_torch(), field) for piece, field in zip(pieces, fields))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[3:, 1:-2],
        lambda x: x.t(),
        lambda x: x[::2],
        lambda x: x[:1].expand(5, -1),
        lambda x: torch.cat([x, x]),
        lambda x: x.flip(0),
        lambda x: x.t() @ x,
        lambda x: x[:0],
    ],
)
@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
def test_a_field_may_be_any_view_or_await_a_reduction(view, mesh):
    u = torch.randint(9, (10, 8)).float()
    result = om.stencil(diffuse, boundary=2)(view(om.distribute_tensor(u, mesh, [S(0)])), 0.25)
    expected = reference(diffuse, 2, view(u), 0.25)[0] if view(u).numel() else view(u)
    assert torch.equal(result.to_torch(), expected)


def test_other_fields_move_to_the_first_distributed_one(make_mesh):
    def mixed(a, b, c, d, mask):
        return torch.where(mask[0, 1], a[1, 0] + b[0, -1], c[-1, 1] * d[0, 0])

    a, b, c, d, mask = *torch.randn(3, 7, 6), torch.randn(7, 6).double(), torch.rand(7, 6) < 0.5
    ours = om.distribute_tensor(b, make_mesh((3,)), [S(1)])
    theirs = om.distribute_tensor(c, make_mesh((2, 2)), [S(0), S(1)])
    result = om.stencil(mixed)(a, ours, theirs, d.numpy(), mask=mask)
    assert (result.device_mesh, result.placements, result.dtype) == (ours.device_mesh, (S(1),), torch.float64)
    assert torch.equal(result.to_torch(), reference(mixed, 0, a.double(), b.double(), c.double(), d, mask)[0])


def test_plain_tensors_give_plain_results():
    u = torch.randn(9, 11)
    result = om.stencil(diffuse, boundary="reflect").iterate(u, 0.1, steps=20)
    assert type(result) is torch.Tensor
    assert torch.equal(result, reference(diffuse, "reflect", u, 0.1, steps=20)[0])


def test_no_scalar_goes_stale(mesh):
    u, captured = line(range(5), mesh), [0]
    scaled = om.stencil(lambda u, factor, up=True: factor * u[1 if up else -1] + captured[0])
    for factor, captured[0] in [(1, 1), (2.5, 1), (np.float32(3), 4), (torch.tensor(2.0), 0), (u.sum(), 7)]:
        assert scaled(u, factor).tolist() == [float(factor) * x + captured[0] for x in (1, 2, 3, 4, 0)]
    assert scaled(u, 1, up=False).tolist() == [7, 7, 8, 9, 10]


def test_results_share_no_memory(mesh):
    u = line(range(4), mesh)
    new, same = om.stencil(lambda u, v: (v[0] + 1, u[0])).iterate(u, u, steps=1)
    copy = om.stencil(lambda u: u[1]).iterate(u, steps=0)
    same.zero_(), copy.add_(10)
    assert (u.tolist(), new.tolist(), copy.tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4], [10, 11, 12, 13])


def test_a_method_can_be_a_stencil_and_dynamo_steps_aside():
    class Model(torch.nn.Module):
        gain = 3

        @om.stencil(boundary="replicate")
        def slope(self, u):
            return self.gain * (u[1] - u[0])

        def forward(self, u):
            return self.slope(2 * u) + 1

    assert torch.compile(Model(), backend="eager")(torch.arange(3.0)).tolist() == [7, 7, 1]


def test_inference_mode_leaves_no_trace(mesh):
    for u in (torch.arange(5.0), line(range(5), mesh)):
        shift = om.stencil(lambda u: u[1] + u[2])
        with torch.inference_mode():
            assert shift(u).tolist() == [3, 5, 7, 4, 0]
        assert shift(u).tolist() == [3, 5, 7, 4, 0]


def test_only_halos_move_and_memory_stays_flat(mesh):
    u = om.rand(30, 20, device_mesh=mesh, placements=[S(0)])
    heat, before = om.stencil(diffuse), [worker.memory_bytes for worker in om.workers()]
    with om.profile() as profile:
        for step in range(50):
            u = heat(u, 0.1 + step / 1000)
    assert (profile.bytes_moved, profile.fallbacks) == (50 * 4 * 20 * 4, [])
    assert all(worker.memory_bytes <= held for worker, held in zip(om.workers(), before))


@pytest.mark.parametrize("seed", range(200, 206))
def test_gradients_are_torchs(seed, make_mesh):
    rng, ndim = random.Random(seed), 1 + seed % 3
    inner, boundary = random_stencil(rng, ndim), random_boundary(rng, ndim)

    def function(u, v, c, gain):
        first, second = inner(u, v, c)
        return torch.sin(gain * first), second

    shape = [rng.randint(3, 7) for _ in range(ndim)]
    plain = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (shape, shape, shape, ())]
    weights, steps, used = torch.randn(shape, dtype=torch.float64), rng.choice([1, 2, 7]), 1 + seed % 2

    def gradients(outputs, inputs):
        loss = sum((output * weights).sum() for output in outputs[:used])
        return [each.cpu() for each in torch.autograd.grad(loss, inputs, materialize_grads=True)]

    expected = gradients(reference(function, boundary, *plain, steps=steps), plain)
    stencil = om.stencil(function, boundary=boundary)
    torch.testing.assert_close(gradients(stencil.iterate(*plain, steps=steps), plain), expected)
    for mesh_shape, placements in rng.sample(LAYOUTS, 3):
        mesh = make_mesh(mesh_shape)
        gain = om.distribute_tensor(plain[3], mesh) if seed % 2 else plain[3]
        ours = [*(om.distribute_tensor(field, mesh, placements) for field in plain[:2]), plain[2], gain]
        torch.testing.assert_close(gradients(stencil.iterate(*ours, steps=steps), ours), expected)


def test_a_field_changed_since_the_forward_pass_is_refused(mesh):
    u = line(range(4), mesh).requires_grad_() * 1
    result = om.stencil(lambda u: u[1] ** 2)(u)
    u.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_wave_takes_large_pieces_through_the_unbuffered_path(make_mesh):
    fields = [torch.randn(60, 70, 130), torch.randn(60, 70, 130), torch.rand(60, 70, 130) / 10]
    pieces = [om.distribute_tensor(field, make_mesh((2,)), [S(1)]) for field in fields]
    outputs = om.stencil(wave, boundary="periodic").iterate(*pieces, steps=5)
    expected = reference(wave, "periodic", *fields, steps=5)
    assert all(torch.equal(output.to_torch(), value) for output, value in zip(outputs, expected))


GRID = torch.zeros(12, 12)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda u: u[0, 0] if u[0, 0] > 0 else 0, "torch.where"),
        (lambda u: math.exp(u[0, 0]), "`math`"),
        (lambda u: torch.cumsum(u[0, 0], 0), "cumsum"),
        (lambda u: u[0, 0].sort(), "sort"),
        (lambda u: torch.fft.fft(u[0, 0]), "fft"),
        (lambda u: u.mean(), "`mean` on the whole field u"),
        (lambda u: 2 * u, r"as in u\[0, 0\]"),
        (lambda u: u[1], "needs 2 offset"),
        (lambda u: u[1:, 0], "offsets must be integers"),
        (lambda u: u[0, 0] * GRID[0, 0], "pass it as an argument"),
        (lambda u: u[0, 0] * GRID, "pass a field as an argument"),
        (lambda u: om.stencil(diffuse)(u, 1), "one stencil inside another"),
        (lambda u: (u[1, 0] - u[0, 0])[-1, 0], "offset into a computed value"),
        (lambda u: None, "must return"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, message):
    with pytest.raises(TypeError, match=message):
        om.stencil(function)(GRID.clone())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: om.stencil(boundary="wrap"), "'wrap' must be a number"),
        (lambda: om.stencil("periodic"), "boundary="),
        (lambda: om.stencil(diffuse, boundary=[0])(GRID, 1), "one for each axis"),
        (lambda: om.stencil(diffuse, boundary={"v": 1})(GRID, 1), r"names \['v'\]"),
        (lambda: om.stencil(diffuse, boundary="reflect")(GRID[:1], 1), "needs more cells"),
        (lambda: om.stencil(diffuse)(GRID), "alpha"),
        (lambda: om.stencil(diffuse)(GRID, GRID[1:]), "one shape"),
        (lambda: om.stencil(diffuse)(GRID.half(), 1), "u is torch.float16"),
        (lambda: om.stencil(lambda u: u[0, 0, 0, 0])(GRID[None, None]), "needs 3 offset"),
        (lambda: om.stencil(diffuse).iterate(GRID, 1, steps=-1), "steps must be at least 0"),
        (lambda: om.stencil(diffuse).iterate(GRID, 1, steps=1e3), "steps must be an integer"),
        (lambda: om.stencil(diffuse).iterate(GRID, 1, steps=2, halo_depth=0), "halo_depth"),
        (lambda: om.stencil(lambda u: (u[0, 1], u[1, 0])).iterate(GRID, steps=2), "cannot feed"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_with_no_compiler_the_user_is_told_once():
    script = """
import onemesh as om
u = om.arange(4.0, device_mesh=om.init_device_mesh("cpu", (2,)), placements=[om.Shard(0)])
print(om.stencil(lambda u: u[1]).iterate(u, steps=2).tolist())
print(om.stencil(lambda u: u[-1])(u).tolist())
"""
    command, environment = [sys.executable, "-c", script], os.environ | {"CC": "no-such-compiler"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["[2.0, 3.0, 0.0, 0.0]", "[0.0, 0.0, 1.0, 2.0]"]
    assert done.stderr.count("plain torch ops") == done.stderr.count("no-such-compiler") == 1
    assert "install gcc" in done.stderr


@pytest.mark.parametrize("seed", range(300, 309))
def test_single_steps_of_wide_pieces_give_torchs_bits(seed, make_mesh):
    rng, ndim = random.Random(seed), 1 + seed % 3
    function, boundary = random_stencil(rng, ndim, radius=rng.choice([2, 3])), random_boundary(rng, ndim)
    for _ in range(4):
        shape = [
            *(rng.randint(7, 90 if ndim == 2 else 20) for _ in range(ndim - 1)),
            rng.choice([53, 104, 4200]),
        ]
        fields = [torch.randn(shape, dtype=torch.float32 if seed % 2 else torch.float64) for _ in range(3)]
        mesh_shape, placements = rng.choice(LAYOUTS)
        ours = [om.distribute_tensor(field, make_mesh(mesh_shape), placements) for field in fields]
        stencil, expected = (
            om.stencil(function, boundary=boundary),
            reference(function, boundary, *fields, steps=5),
        )
        for found in (fields, ours):
            state, _ = om.scan(lambda state, _: (stencil(*state, found[2]), None), found[:2], length=5)  # noqa: B023
            assert all(torch.equal(x.cpu(), y) for x, y in zip(state, expected)), (
                shape,
                boundary,
                placements,
            )
