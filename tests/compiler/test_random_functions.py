"""Random functions of views, writes and arithmetic, on arguments that may share memory, equal plain torch."""

import random

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from onemesh.layout.strides import may_overlap
from tests.compare import assert_same, place, placements_of
from tests.tensors.test_random_programs import statement

pytestmark = pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")

NAMES = {"torch": torch, "F": F, "moved": lambda x: x.clone(memory_format=torch.contiguous_format)}


def extended(rng, lines, values, others, count, gradients):
    """Add lines that work on the plain `values`, which they change."""
    for _ in range(count):
        number = rng.choice([rng.randrange(len(values)), len(values) - 1])
        x = values[number]
        source, other = statement(rng, x, gradients), torch.randn(x.shape, dtype=x.dtype)
        # Strides leave open the order in memory of what is computed from an overlapping tensor.
        if x.ndim > 4 or not 0 < x.numel() < 500 or may_overlap(tuple(x.shape), x.stride()):
            continue
        try:
            result = eval(source, {**NAMES, "x": x, "other": other})
        except (RuntimeError, IndexError):
            continue
        lines.append(f"x, other = x{number}, others[{len(others)}]; x{len(values)} = {source}")
        values.append(result)
        others.append(other)


def source_of(rng, base, others, gradients):
    values, before, inside, after = [base.clone()], [], [], []
    extended(rng, before, values, others, 3, gradients)
    given = ", ".join(f"x{n}" for n in range(len(values)))
    extended(rng, inside, values, others, 8, gradients)
    kept = rng.sample(range(len(values)), min(3, len(values)))
    returned = "".join(f"x{n}, " for n in kept)
    values = [values[n] for n in kept]
    extended(rng, after, values, others, 2, gradients)
    return "\n".join(
        [
            f"def function(others, {given}):",
            *(f"    {line}" for line in (*inside, f"return {returned}")),
            "def script(function, x0, others):",
            *(f"    {line}" for line in (*before, f"given = [{given}]")),
            f"    {''.join(f'x{n}, ' for n in range(len(kept)))} = function(others, *given)",
            *(f"    {line}" for line in after),
            f"    return [*given, {', '.join(f'x{n}' for n in range(len(values)))}]",
        ]
    )


def outcome(names, wrap, base, others):
    results = names["script"](wrap(names["function"]), base.clone(), others)
    if base.requires_grad:
        sum((result * result).sum() for result in results).backward()
    return results, base.grad


@pytest.mark.parametrize("seed", range(16))
def test_random_functions_match_torch(make_mesh, seed):
    rng, gradients, others = random.Random(seed), seed % 2 == 1, []
    mesh = make_mesh(rng.choice([(2,), (3,), (2, 2)]))
    base = torch.randn([rng.randint(2, 6) for _ in range(rng.randint(1, 3))], dtype=torch.float64)
    source, names = source_of(rng, base.requires_grad_(gradients), others, gradients), {**NAMES}
    exec(source, names)
    ours = [place(x, mesh, rng.choice(placements_of(x, mesh, partial=True))) for x in (base, *others)]
    try:
        expected = outcome(names, lambda function: function, base, others)
    except RuntimeError:
        pytest.skip("the function overwrites what autograd has saved")
    try:
        assert_same(outcome(names, om.compile, ours[0], ours[1:]), expected)
    except Exception as error:
        error.add_note(source)
        raise
