"""A seeded part of `make ops`, with gradients and other dtypes. The other seeds and ops are for `tests.opdb`."""

import random

import pytest
import torch

from tests import emulated_gpu

SHARES = {
    "gradients": ({"order": 1, "others": "split"}, 40),
    "second derivatives": ({"order": 2}, 10),
    "plain operands": ({"others": "plain"}, 20),
    "in place": ({"form": "inplace"}, 10),
    "out": ({"form": "out"}, 10),
    **{
        str(dtype): ({"dtype": dtype}, 10)
        for dtype in (torch.int64, torch.bool, torch.bfloat16, torch.complex64)
    },
}


@pytest.mark.parametrize("share", SHARES)
def test_a_seeded_part_of_the_op_samples(share, mesh):
    from tests import opdb  # Importing op_db takes seconds, which collection should not.

    options, count = SHARES[share]
    setting = opdb.Setting(samples=2, **options)
    chosen = random.Random(share).sample([info for info in opdb.op_db if opdb.applies(info, setting)], count)
    if emulated_gpu.is_active():  # The emulator has no sparse CUDA tensors.
        chosen = [info for info in chosen if info.name != "to_sparse"]
    outcomes = {opdb.name_of(info): opdb.judge(info, setting, mesh) for info in chosen}
    worst = {name: opdb.worst(found) for name, found in outcomes.items() if found}
    assert not {name: o.reason for name, o in worst.items() if o.verdict in (opdb.ERROR, opdb.WRONG)}
    assert sum(o.verdict == opdb.NATIVE for o in worst.values()) >= len(worst) / 2 > 0
