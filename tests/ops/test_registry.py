import pytest
import torch

from onemesh.ops.registry import rule
from onemesh.sharding.op_table import RULES


def test_a_second_rule_for_an_op_is_refused():
    op = torch.ops.aten.mm.default
    first = RULES[op]
    with pytest.raises(ValueError, match=r"aten\.mm\.default has a rule already"):
        rule(op, "ik,kj->ij")
    assert RULES[op] is first
