"""A GPU's faults come to light late. They must spoil exactly what they would on a CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from onemesh.devices.device import Check
from onemesh.runtime.protocol.commands import Failure
from onemesh.runtime.worker.checks import PendingChecks
from tests.compiled import split
from tests.parallel import models
from tests.processes import pool_set_aside


def added(checks, done, error=None, depends=0):
    def verify():
        if error:
            raise IndexError(error)

    return checks.add(Check(lambda: done, verify), lambda e: Failure(False, 0, str(e), ""), depends)


def test_only_what_depends_on_a_failed_check_falls():
    checks = PendingChecks()
    good, bad = added(checks, True), added(checks, True, "cause")
    late, consequence = added(checks, False, "late"), added(checks, True, "consequence", depends=bad)
    for handle, mask in enumerate([good, good | bad, late, bad | consequence, consequence]):
        checks.mark([handle], mask)
    assert {h: f.headline for h, f in checks.resolve(wait=False).items()} == {1: "cause", 3: "cause"}
    assert 0 not in checks.masks and len(checks.behind(2)) == 1
    assert {h: f.headline for h, f in checks.resolve(wait=True).items()} == {2: "late"}
    assert checks.masks == {}


BAD = {
    "embedding": lambda x, index: F.embedding(index, x),
    "embedding_bag": lambda x, index: F.embedding_bag(index[None], x),
    "index": lambda x, index: x[index],
    "index_select": lambda x, index: x.index_select(0, index),
    "gather": lambda x, index: x.gather(0, index[:, None]),
    "scatter": lambda x, index: x.scatter(0, index[:, None], 1.0),
    "index_put": lambda x, index: x.index_put([index], x[:2]),
    "index_add": lambda x, index: x.index_add(0, index, x[:2]),
    "index_copy": lambda x, index: x.index_copy(0, index, x[:2]),
    "index_fill": lambda x, index: x.index_fill(0, index, 1.0),
    "take": lambda x, index: x.take(index),
    "cross_entropy": lambda x, index: F.cross_entropy(x.T[:2], index),
    "multi_margin_loss": lambda x, index: F.multi_margin_loss(x[:2], index),
    "binary_cross_entropy": lambda x, index: F.binary_cross_entropy(
        x[0, :2].sigmoid() * index, x[0, :2].sigmoid()
    ),
    "multinomial": lambda x, index: (x[0, :2].abs() - index).multinomial(1),
}


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
@pytest.mark.parametrize("placement", [om.Replicate(), om.Shard(0)], ids=str)
@pytest.mark.parametrize("name", BAD)
def test_a_bad_index_is_named_and_other_tensors_live_on(name, placement, mesh):
    plain = torch.randn(6, 4)
    x = om.distribute_tensor(plain, mesh, [placement])
    with pytest.raises(
        om.WorkerError, match=r"test_checks.py.*(out of|valid range|between 0 and 1|probability)"
    ):
        (BAD[name](x, torch.tensor([1, 99])) * 2).sum().item()
    assert torch.equal((x * 3).to_torch(), plain * 3)
    om.synchronize()


def test_a_write_spoils_its_base_and_an_unread_fault_is_reported(mesh):
    x = split(torch.zeros(6, 4), mesh)
    x[:, 1:].index_fill_(1, torch.tensor([7]), 1.0)
    with pytest.raises(om.WorkerError, match="index 7 is out of bounds"):
        om.synchronize()
    with pytest.raises(om.WorkerError, match="index 7 is out of bounds"):
        x[:, 0].tolist()
    om.synchronize()


@pytest.mark.parametrize("kinds", ["pp=3", "fsdp=2", "tp=2"])
def test_a_bad_token_reaches_the_loss_and_the_next_batch_is_right(kinds, make_mesh):
    theirs, ids = models.neox().eval(), models.tokens()
    ours = om.parallelize(copy.deepcopy(theirs), models.mesh_of(make_mesh, kinds))
    loss = ours(ids.index_fill(1, torch.tensor([2]), 999), labels=ids).loss
    loss.backward()
    for spoilt in (loss, ours.get_input_embeddings().weight.grad):
        with pytest.raises(om.WorkerError, match=r"embedding.*\n*.*index out of range"):
            spoilt.sum().item()
    assert ours(ids, labels=ids).loss.item() == pytest.approx(theirs(ids, labels=ids).loss.item(), rel=1e-4)
    om.synchronize()


@pytest.mark.gpu
def test_an_assert_in_a_users_kernel_names_its_line_and_a_new_mesh_goes_on():
    def assert_on_rank_one(x):
        return x[torch.tensor([9 * om.communicator().rank], device=x.device)]

    with pool_set_aside():
        mesh = om.init_device_mesh("cuda", (2,))
        with pytest.raises(
            om.WorkerLost, match=r"assert_on_rank_one at .*test_checks.py.*GPU unusable.*assert"
        ):
            om.local_map(assert_on_rank_one, [om.Shard(0)])(split(torch.ones(4), mesh))
        assert split(torch.ones(4), om.init_device_mesh("cuda", (2,))).sum().item() == 4
