import pytest
import torch

import onemesh.ops  # noqa: F401
from onemesh.sharding import op_table


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other versions lack some ops")
def test_every_op_with_a_rule_exists():
    assert not op_table.ABSENT


def test_an_op_that_torch_lacks_gets_no_rule(monkeypatch):
    monkeypatch.setattr(op_table, "ABSENT", set())
    aten = type(op_table.aten)()
    assert list(op_table.overloads([aten.no_such_op.default, aten.mm.default])) == [torch.ops.aten.mm.default]
    assert sorted(op_table.ABSENT) == ["no_such_op"]
