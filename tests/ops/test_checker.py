import collections
import functools
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

import onemesh as om
from onemesh.runtime.controller.api import current_pool
from onemesh.sharding.factors import Factors
from onemesh.sharding.op_table import RULES
from onemesh.torch_compat import internals
from tests.compare import check
from tests.ops.cases import CASES
from tests.ops.checker import Recorded, check_call, recorded

# Their own tests are in test_random.py, test_transformer_ops.py and test_foreach.py.
ELSEWHERE = ("aten.native_dropout.", "aten.linear.", "aten._foreach_", "aten._fused_")


@functools.cache
def calls_by_case():
    """Each kind of call goes to the first case that makes it, since cases share many."""
    seen, found = set(), {name: [] for name in CASES}
    for backward in (False, True):
        for name, case in CASES.items():
            counts = collections.Counter()
            for call in recorded(case.function, case.inputs(), backward and case.gradients):
                kind = call.op if backward or call.op.is_view else _kind(call)
                counts[kind] += 1
                if kind not in seen and counts[kind] <= (1 if backward or call.op.is_view else 2):
                    found[name].append(call)
            seen.update(counts, (call.op for call in found[name]))
    return found


def _kind(call):
    tensors = [leaf for leaf in tree_leaves(call.args) if torch.is_tensor(leaf)]
    return call.op, *((x.dtype, x.ndim, bool(x.isnan().any())) for x in tensors[:2])


@pytest.mark.parametrize("name", CASES)
def test_rules_agree_with_torch_on_every_layout(name, make_mesh):
    line, grid = make_mesh((3,)), make_mesh((2, 2))
    for seed, call in enumerate(calls_by_case()[name]):
        if torch.Tag.nondeterministic_seeded not in call.op.tags:
            check_call(call, line, grid, seed)


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_split_batch_gives_values_and_gradients_with_no_fallback(name, mesh):
    case = CASES[name]
    inputs = case.inputs()
    placements = [[om.Shard(0)], *([om.Replicate()] for _ in inputs[1:])]
    options = {"gradients": case.gradients, "rtol": 1e-3, "atol": 1e-3}
    with om.profile() as profile:
        check(case.function, inputs, mesh, placements, fallback=True, **options)
    on_host = current_pool().missing_kernels if mesh.device_type == "cuda" else ()
    assert [op for op in profile.fallbacks if op not in on_host] == []


def test_no_rule_is_left_unchecked():
    checked = {call.op for calls in calls_by_case().values() for call in calls}
    dispatched = {op for op in RULES if op.namespace == "aten" and internals.is_dispatched(op)}
    # Older torch has named tensors.
    named = {op for op in dispatched if re.search("(?i)dimname|names_dim", str(op))}
    unchecked = sorted(str(op) for op in dispatched - named - checked if not str(op).startswith(ELSEWHERE))
    assert not unchecked, "add a line to cases.py for each"


@pytest.mark.parametrize(
    "claim",
    [
        lambda x: Factors({x: "ij"}, ["ij"]),
        lambda x: Factors({x: "ij"}, ["ij"], whole="j", linear=True),
    ],
    ids=["that rows can be cut", "that it is linear"],
)
def test_the_checker_catches_a_false_claim(claim, make_mesh, monkeypatch):
    name = f"softmax{id(claim)}"  # When the collector ends an op, torch forgets a later one of the same name too.

    @torch.library.custom_op(f"checked::{name}", mutates_args=())
    def softmax(x: torch.Tensor) -> torch.Tensor:
        return x.softmax(1)

    softmax.register_fake(torch.empty_like)
    op = getattr(torch.ops.checked, name).default
    om.register_rule(op, "ij->ij", whole="j")
    monkeypatch.setitem(RULES, op, lambda call, x: claim(x))
    with pytest.raises(AssertionError, match="not close"):
        check_call(Recorded(op, (torch.randn(4, 5),), {}), make_mesh((3,)), make_mesh((2, 2)))
