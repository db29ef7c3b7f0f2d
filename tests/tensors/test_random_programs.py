"""Random programs of views, writes, arithmetic and windows give what they give in plain torch."""

import random

import pytest
import torch
import torch.nn.functional as F

from onemesh.layout.strides import extent, may_overlap
from tests.compare import assert_same, place, placements_of

pytestmark = pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")


def factorised(rng, count):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0] or [2]))
        count //= shape[-1]
    return rng.sample([*shape, count], len(shape) + 1)


def index(rng, shape):
    def one(size):
        if size and rng.random() < 0.25:
            return str(rng.randrange(-size, size))
        start, stop = rng.choice(["", rng.randint(0, size // 2)]), rng.choice(["", -1, rng.randint(0, size)])
        return f"{start}:{stop}:{rng.choice([1, 1, 1, 2, 3])}"

    return ", ".join(map(one, shape[: rng.randint(1, 3)])) or "..."


def strided(rng, x):
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    strides = [rng.choice([0, 1, 2, 3, *x.stride()]) for _ in shape]
    room = x.untyped_storage().nbytes() // x.itemsize - extent(shape, strides)
    return f"x.as_strided({shape}, {strides}, {rng.randint(0, max(room, 0))})"


def statement(rng, x, gradients):
    """An expression in `x`, `other`, which is a new tensor of x's shape, and `moved`."""
    a, b = (rng.randrange(max(x.ndim, 1)) for _ in range(2))
    size, small = x.shape[a] if x.ndim else 1, rng.randint(1, 3)
    views = [
        *[f"x[{index(rng, x.shape)}]"] * 4,
        *[f"x.reshape({factorised(rng, x.numel())})"] * 3,
        f"x.transpose({a}, {b})",
        f"x.permute({rng.sample(range(x.ndim), x.ndim)})",
        f"x.unsqueeze({a}).expand({[*x.shape[:a], small, *x.shape[a:]]})",
        "x.squeeze()",
        f"x.diagonal({rng.randint(-2, 2)}, {a}, {b})",
        f"x.unfold({a}, {rng.randint(1, max(size, 1))}, {small})",
        f"x.chunk(2, {a})[-1]",
        f"x.transpose_({a}, {b})",
        f"x.unsqueeze_({a})",
    ]
    if not gradients:
        views += [strided(rng, x), "x.detach()"]
        views += ["x.conj()", "x.imag", "x.real"] * 2 * x.is_complex()
    writes = [f"x.fill_({small})"]
    if not may_overlap(tuple(x.shape), x.stride()):
        writes += ["x.copy_(other)", "x.add_(other)", f"x.sub_(x.roll(1, {a}))", "x.neg_()"]
        writes += [f"x[{index(rng, x.shape)}].add_({small})"]
        writes += [] if gradients else ["torch.add(other, 1, out=x)"]
    results = [
        "x + other",
        "x * other",
        "x.contiguous()",
        "moved(x)",
        f"x.sum({a}, keepdim={small == 1})",
        f"x.sum({a}) - other.sum({a})",
        f"x.roll({rng.randint(-4, 4)}, {a})",
        f"x.flip({a})",
        f"x.diff(dim={a})",
        f"torch.cat([x, other], {a})",
        f"F.pad(x, {[rng.randint(-1, 2) for _ in range(2 * min(x.ndim, small))]})",
        f"F.pad(x, {[rng.randint(0, 2) for _ in range(2)]}, {rng.choice(['reflect', 'circular'])!r})",
    ]
    if not x.is_complex():
        results += [
            f"x.amax({a})",
            f"F.layer_norm(x, {list(x.shape[a:])})",
            f"F.max_pool1d(x, {small}, 2, ceil_mode=True)",
            f"F.conv1d(x, other.reshape(-1, *x.shape[-2:])[:3, :, :2], stride={small}, padding=1)",
        ]
    return rng.choice(rng.choice([views, views, writes, results, results]))


def run_program(mesh, elsewhere, rng, gradients, log):
    dtype = torch.complex128 if not gradients and rng.random() < 0.2 else torch.float64

    def new(shape):
        theirs = torch.randn(shape, dtype=dtype)
        placements = rng.choice(placements_of(theirs, mesh, partial=True))
        log.append(f"# {tuple(shape)} {placements}")
        return place(theirs, mesh, placements), theirs

    def moved(x):
        there = rng.choice([mesh, elsewhere])
        placements = rng.choice(placements_of(x, there))
        log.append(f"# to {there.label()} {placements}")
        return x.redistribute(there, placements).contiguous()

    leaves = [x.requires_grad_(gradients) for x in new([rng.randint(1, 7) for _ in range(rng.randint(1, 3))])]
    pairs = [[x.clone() for x in leaves]]
    for _ in range(14):
        number = rng.choice([rng.randrange(len(pairs)), len(pairs) - 1])
        ours, theirs = pairs[number]
        if theirs.ndim > 4 or theirs.numel() > 1000:
            continue
        source = statement(rng, theirs, gradients)
        others = new(theirs.shape) if "other" in source else (None, None)
        names = {"torch": torch, "F": F, "moved": lambda x: x.clone(memory_format=torch.contiguous_format)}
        try:
            expected = eval(source, {**names, "x": theirs, "other": others[1]})
        except (RuntimeError, IndexError):
            continue
        log.append(f"x{len(pairs)} = {source}, where x is x{number}")
        result = eval(source, {**names, "x": ours, "other": others[0], "moved": moved})
        assert result.shape == expected.shape
        if expected.numel() and may_overlap(tuple(theirs.shape), theirs.stride()):
            if result.stride() != expected.stride():
                continue  # equal strides leave the order of a result's dimensions open
        elif expected.numel():
            assert all(n == 1 or a == b for n, a, b in zip(result.shape, result.stride(), expected.stride()))
            assert result.storage_offset() == expected.storage_offset()
        pairs.append([result, expected])
        if rng.random() < 0.2:
            assert_same(*rng.choice(pairs))
    for number, (ours, theirs) in enumerate(pairs):
        log.append(f"check x{number}")
        assert_same(ours, theirs)
    if gradients:
        weights = [new(theirs.shape) for _, theirs in pairs]
        for side in (1, 0):
            try:
                sum((pair[side] * w[side]).sum() for pair, w in zip(pairs, weights)).backward()
            except RuntimeError:
                if side:
                    return  # the program overwrote what autograd had saved
                raise
        assert_same(*(leaf.grad for leaf in leaves))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_match_torch(make_mesh, seed, gradients):
    rng, log = random.Random(f"{seed} {gradients}"), []
    mesh = make_mesh(rng.choice([(2,), (3,), (4,), (2, 2), (1, 3)]))
    try:
        run_program(mesh, make_mesh((3,)), rng, gradients, log)
    except Exception as error:
        error.add_note("\n".join([mesh.label(), *log]))
        raise
