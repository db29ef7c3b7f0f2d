import math
import random
import shutil
import subprocess

import numpy as np
import pytest
import torch
from scipy import stats

from onemesh.devices import nvrtc
from onemesh.ops.creation import philox
from onemesh.ops.creation.philox import draw

KEY = 0x1234_5678_9ABC_DEF1
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CASES = [
    *[(kind, dtype, -1.5, 2.0) for kind in ("uniform", "normal") for dtype in [*FLOATS, torch.complex64]],
    ("integer", torch.int64, -5, 2**40),
    ("integer", torch.uint8, 3, 200),
    *[("bernoulli", dtype, 0.3, 0) for dtype in [torch.bool, torch.int16, *FLOATS, torch.complex128]],
]


def whole(kind, shape, dtype, a, b, key=KEY, device="cpu"):
    return draw(kind, key, shape, tuple(((0, size),) for size in shape), dtype, device, a, b)


def reference(counter, key):
    """Philox4x32-10 as the paper gives it."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def words(counter):
    return reference((counter % 2**32, counter >> 32, 0, 0), (KEY % 2**32, KEY >> 32))


def test_random123_known_answers():
    assert reference([0] * 4, [0] * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert reference([2**32 - 1] * 4, [2**32 - 1] * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    pi = reference((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0))
    assert pi == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)
    drawn = whole("uniform", (4,), torch.float32, 0, 2**24, key=0)
    assert drawn.tolist() == [0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]


@pytest.mark.parametrize("start", [0, 2**34 - 100, 2**61])
def test_values_follow_the_reference_at_any_index(start):
    def piece(kind, dtype, a, b):
        return draw(kind, KEY, (2**62,), (((start, start + 200),),), dtype, "cpu", a, b).tolist()

    indices = range(start, start + 200)
    assert piece("uniform", torch.float32, 0, 2**24) == [words(i // 4)[i % 4] >> 8 for i in indices]
    pairs = [words(i // 2)[2 * (i % 2) :] for i in indices]
    assert piece("uniform", torch.float64, 0, 2**53) == [(w[1] >> 5 << 26) + (w[0] >> 6) for w in pairs]
    fractions = [sum(word << 32 * k for k, word in enumerate(words(i))) for i in indices]
    for low, high in [(-3, 4), (-(2**63), 2**62), (-(2**63), 2**63)]:
        assert piece("integer", torch.int64, low, high) == [
            low + (f * (high - low) >> 128) for f in fractions
        ]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 4e-15)])
def test_normal_is_box_muller_to_the_dtypes_precision(dtype, tolerance):
    expected = []
    for counter in range(500):
        w = words(counter)
        if dtype == torch.float32:
            units = [float(np.float32(v >> 1) + np.float32(0.5)) / 2**31 for v in w[::2]]
            draws = [(u, ((v & ~3 | 2) ^ 2**31) / 2**32, v) for u, v in zip(units, w[1::2])]
        else:
            u, turn = (((w[k + 1] >> 5 << 26) + (w[k] >> 6)) / 2**53 for k in (0, 2))
            draws = [(1 - u, turn, w[2])]
        for u, turn, mirrors in draws:
            radius, angle = math.sqrt(-2 * math.log(u)), (turn - 0.5) * math.pi / 2
            point = [radius * math.cos(angle) * (-1) ** (mirrors & 1), radius * math.sin(angle)]
            expected += point[::-1] if mirrors & 2 else point
    assert np.abs(whole("normal", (len(expected),), dtype, 0, 1).numpy() - expected).max() < tolerance


@pytest.mark.parametrize(("kind", "dtype", "a", "b"), CASES)
def test_any_box_is_that_slice_of_the_whole(kind, dtype, a, b):
    rng = random.Random(0)
    for shape in [(), (0, 3), (1,), (1500,), (7, 1, 5), (3, 700), (300, 3), (4, 3, 5, 6)]:
        full = whole(kind, shape, dtype, a, b)
        assert full.shape == shape and full.dtype == dtype
        for _ in range(12):
            box, expected = [], full
            for dim, size in enumerate(shape):
                ends = [sorted(rng.choices(range(size + 1), k=2)) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
                box.append(((0, size),) if rng.random() < 0.4 else tuple(map(tuple, ends)))
                index = [i for start, stop in box[-1] for i in range(start, stop)]
                expected = expected.index_select(dim, torch.tensor(index, dtype=torch.int64))
            piece = draw(kind, KEY, shape, tuple(box), dtype, "cpu", a, b)
            assert piece.is_contiguous() and torch.equal(piece, expected), (shape, box)


@pytest.mark.parametrize(("kind", "dtype", "a", "b"), CASES)
def test_threads_and_instruction_sets_give_the_same_bits(kind, dtype, a, b, monkeypatch):
    native, pieces = philox._native(), []
    for threads, portable in [(1, True), (3, False)]:
        options = (threads, portable)
        monkeypatch.setattr(philox, "_native", lambda o=options: lambda *args: native(*args[:-2], *o))
        pieces.append(draw(kind, KEY, (40_000, 13), (((1, 40_000),), ((0, 3), (5, 13))), dtype, "cpu", a, b))
    assert torch.equal(*pieces)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distributions(dtype):
    normal = whole("normal", (200_000,), dtype, 3, 2).double().numpy()
    uniform = whole("uniform", (200_000,), dtype, -1, 4).double().numpy()
    assert stats.kstest(normal, stats.norm(3, 2).cdf).pvalue > 1e-3
    assert stats.kstest(uniform, stats.uniform(-1, 5).cdf).pvalue > 1e-3
    angles = np.arctan2(normal[::2] - 3, normal[1::2] - 3)
    assert stats.kstest(angles, stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-3
    other = whole("normal", (200_000,), dtype, 3, 2, key=KEY + 1).numpy()
    for partner in [other, *(np.roll(normal, lag) for lag in (1, 2, 4))]:
        assert abs(np.corrcoef(normal, partner)[0, 1]) < 0.01


def test_complex_normal_has_the_given_variance_in_all():
    z = whole("normal", (100_000,), torch.complex128, 0, 2)
    assert z.real.var() == pytest.approx(2, rel=0.02) and z.imag.var() == pytest.approx(2, rel=0.02)


def test_integers_have_no_modulo_bias():
    assert stats.chisquare(whole("integer", (70_000,), torch.int32, -3, 4).add(3).bincount()).pvalue > 1e-3
    # Taking 64 bits modulo this span would put half of the values in the first third.
    values = whole("integer", (90_000,), torch.int64, -(2**63), 2**62)
    assert stats.chisquare((values >> 62).add(2).bincount()).pvalue > 1e-3
    assert stats.chisquare((values % 3).bincount()).pvalue > 1e-3


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 1])
def test_bernoulli(p):
    mask = whole("bernoulli", (100_000,), torch.bool, p, 0)
    assert stats.binomtest(int(mask.sum()), mask.numel(), p).pvalue > 1e-3
    for dtype in [torch.int64, *FLOATS]:
        assert torch.equal(whole("bernoulli", (100_000,), dtype, p, 0), mask.to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("a", "b"), [(0, 1), (-0.3, 0.1), (100, 101), (-7.1, -7)])
def test_uniform_stays_in_its_range_after_rounding(dtype, a, b):
    x = whole("uniform", (100_000,), dtype, a, b)
    assert a <= x.min().item() and x.max().item() < b and bool((x < b).all())
    assert whole("uniform", (3,), dtype, 2, 2).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("kind", "a", "b"),
    [
        ("uniform", 2, 1),
        ("uniform", 0, math.inf),
        ("normal", 0, -1),
        ("integer", 3, 3),
        ("bernoulli", 1.1, 0),
    ],
)
def test_bad_parameters_are_refused(kind, a, b):
    with pytest.raises(ValueError):
        whole(kind, (3,), torch.float32, a, b)


def test_a_box_outside_the_shape_is_refused():
    with pytest.raises(ValueError, match="does not lie within"):
        draw("normal", KEY, (3,), (((0, 4),),), torch.float32, "cpu", 0, 1)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_kernel_compiles(tmp_path):
    (tmp_path / "draw.cu").write_text(philox.cuda_source(1, 4, 11))
    subprocess.run(["nvcc", *nvrtc.OPTIONS, "-arch=sm_90", "--ptx", "draw.cu"], cwd=tmp_path, check=True)
    assert ".entry draw" in (tmp_path / "draw.ptx").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype", "a", "b"), CASES)
def test_a_gpu_draws_what_a_cpu_does(kind, dtype, a, b):
    box = (((1, 300),), ((0, 2), (3, 4)), ((0, 3), (5, 13)))
    on_gpu, on_cpu = (draw(kind, KEY, (300, 4, 13), box, dtype, device, a, b) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu.cpu(), on_cpu)
