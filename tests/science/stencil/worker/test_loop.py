import os
import random
import weakref

import pytest
import torch
import torch.nn.functional as F

from onemesh.layout.halos import Tiling
from onemesh.science.expressions.program import BINARY, UNARY
from onemesh.science.stencil.scheme import StencilCall
from onemesh.science.stencil.worker import cpu_engine, loop
from tests.stencils import on_threads, random_boundary, random_stencil, reference, traced

SEEDS = range(int(os.environ.get("ONEMESH_TEST_SEEDS", "6")))


@pytest.fixture(autouse=True)
def fresh_loops():
    loop.idle_loops.clear()
    yield
    loop.idle_loops.clear()
    loop.compiler_failures.clear()


def check_random_stencil(seed, shapes, layouts):
    rng, ndim = random.Random(seed), 1 + seed % 3
    function, dtype = random_stencil(rng, ndim), rng.choice([torch.float32, torch.float64])
    for _ in range(shapes):
        shape = [rng.randint(3, 15) for _ in range(ndim)]
        shape[rng.randrange(ndim)] = rng.randint(3, 16) if ndim == 3 else rng.choice([40, 2500])
        generator = torch.Generator().manual_seed(seed)
        fields = [torch.randn(shape, dtype=dtype, generator=generator) for _ in range(3)]
        boundary, steps = random_boundary(rng, ndim), rng.randint(1, 7)
        expected, call = (
            reference(function, boundary, *fields, steps=steps),
            traced(function, boundary, *fields),
        )
        for _ in range(layouts):
            counts = [1] * ndim
            for _ in range(rng.randint(0, 2)):
                counts[rng.randrange(ndim)] = rng.randint(2, 4 if ndim < 3 else 3)
            depths = rng.choice([None, 1, 2, 4]), rng.choice([None, 1, 2, 3])
            outputs, _ = on_threads(call, counts, steps, *depths)
            assert all(map(torch.equal, outputs, expected)), (shape, boundary, steps, counts, depths)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_stencils_give_torchs_bits_on_any_layout_and_depth(seed):
    check_random_stencil(seed, shapes=4, layouts=3)
    assert not loop.compiler_failures


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_so_do_they_without_a_compiler(seed, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    cpu_engine._sweep.cache_clear()
    check_random_stencil(seed, shapes=3, layouts=2)
    assert "no-such-compiler" in loop.compiler_failures["cpu"]


@pytest.mark.parametrize("shape", [(40000,), (50, 8300), (13, 110, 1100)])
@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
def test_threads_and_tiles_work_in_place(shape, boundary):
    ndim, here = len(shape), (0,) * len(shape)

    def wave(u, previous, c):
        ends = sum(u[tuple(by * (a == axis) for a in range(ndim))] for axis in range(ndim) for by in (-2, 1))
        return c[here] * ends + 0.1 * u[(1,) * ndim] - 0.5 * previous[here], u[here]

    fields = [torch.randn(shape) for _ in range(3)]
    expected, threads = reference(wave, boundary, *fields, steps=5), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        outputs, _ = on_threads(traced(wave, boundary, *fields), [1] * ndim, 5, None, 2)
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, outputs, expected))


@pytest.mark.parametrize("shape", [(300,), (30, 200), (40, 90, 20)])
def test_a_halo_may_be_deeper_than_a_tile(shape, monkeypatch):
    monkeypatch.setattr(cpu_engine, "_ROW_BYTES", dict.fromkeys((1, 2, 3), (64, 64)))
    monkeypatch.setattr(cpu_engine, "_ring_bytes", lambda ndim: 0)
    here = (0,) * len(shape)
    far = (*here[1:], -5) if len(shape) < 3 else (1, -2, 1)

    def drift(u, previous, c):
        return u[far] * c[here] - previous[here], u[here]

    fields = [torch.randn(shape) for _ in range(3)]
    outputs, _ = on_threads(traced(drift, 1, *fields), [1] * len(shape), 15, None, 5)
    assert all(map(torch.equal, outputs, reference(drift, 1, *fields, steps=15)))


def test_a_kept_plan_holds_no_field_and_leaves_earlier_results_alone():
    call = traced(lambda u: u[-1, 0] + u[0, 1], "periodic", torch.zeros(300, 400))
    run = StencilCall(call.scheme, Tiling.even((300, 400), [1, 1]))
    fields = torch.arange(3.0)[:, None, None].repeat(1, 300, 400)
    results = [loop.advance(None, run, 3, [field], [])[0] for field in fields]
    assert len(loop.idle_loops) == 1
    assert torch.equal(torch.stack(results), 8 * fields)
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in (fields, *results)]
    del fields, results
    assert not any(reference() is not None for reference in memory)


def test_a_deep_halo_divides_the_messages():
    call = traced(lambda u: u[-1] + u[1], 0, torch.arange(64.0))
    assert [on_threads(call, [2], 12, depth)[1] for depth in (1, 4)] == [24, 6]


def test_composite_functions_agree_with_torch():
    def composites(u):
        x, y, z = u[0], u[1], u[-1]
        return (
            *(
                x // y,
                1 // y,
                x // 0.1,
                x % y,
                torch.fmin(x, y),
                torch.fmax(x, y),
                x.frac(),
                torch.lerp(x, y, 0.3),
            ),
            *(
                torch.addcmul(x, y, z, value=2),
                x.addcdiv(y, z),
                F.leaky_relu(x, 0.2),
                F.silu(x),
                F.softplus(9 * x),
            ),
            *(x**-3, x**0.5, 2**x, x.rsqrt(), torch.heaviside(x, x * 0 + 0.5), ((x > 0) & ~(y > z)) * z),
        )

    u = torch.tensor([1, 0.1, -7.5, 2, 0, 3, torch.nan, -1, -0.25, 6, -3], dtype=torch.float64)
    outputs, _ = on_threads(traced(composites, 1, u), [1], 1)
    torch.testing.assert_close(outputs, reference(composites, 1, u), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_agree_with_torch_and_do_not_depend_on_the_lane(dtype):
    def everything(u):
        # torch's fmod gives NaN where the quotient overflows, so nothing is divided by a tiny number.
        x, y = u[0], torch.where(abs(u[1]) < 1e-30, 0, u[1])
        unary = [getattr(torch, name)(x) for name in (*UNARY, "sigmoid", "round", "sign", "abs", "relu")]
        binary = [getattr(torch, name)(x, y) for name in (*BINARY, "minimum", "maximum", "remainder")]
        return (*unary, *binary, x.clamp(-1, 2), x.clamp(max=y))

    u = torch.randn(200, dtype=dtype, generator=torch.Generator().manual_seed(0)) * 2
    u[::13] = torch.tensor(
        [0, -0.0, 1, -1, 0.5, 2.5, 1e-40, 80, -90, 1e6, 3e9, 1e30, -1e30, torch.inf, -torch.inf, torch.nan]
    )
    call = traced(everything, 1, u)
    outputs, _ = on_threads(call, [1], 1)
    torch.testing.assert_close(outputs, reference(everything, 1, u), equal_nan=True)
    for counts in ([3], [7]):
        torch.testing.assert_close(on_threads(call, counts, 1)[0], outputs, equal_nan=True, rtol=0, atol=0)
