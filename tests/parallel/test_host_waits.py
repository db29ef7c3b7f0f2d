"""A GPU is never left waiting: workers queue a step without once waiting for the card."""

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compiled import split
from tests.host_waits import host_waits
from tests.parallel import models

pytestmark = pytest.mark.gpu


@pytest.fixture
def device_type():
    return "cuda"


def test_the_count_sees_a_wait(mesh):
    with host_waits(mesh) as waits:
        om.ones(3, device_mesh=mesh).tolist()
    assert len(waits) == 1


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("kind", ["dp", "fsdp", "tp", "cp", "pp"])
def test_a_llama_step_that_reads_no_value(kind, fused, make_mesh):
    mesh = make_mesh((2,), [kind])
    model = om.parallelize(models.llama(6, 2), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    def step():
        ids = models.tokens(length=8)
        with torch.autocast("cuda", torch.bfloat16, enabled=bool(fused)):
            if kind == "pp":
                om.pipeline_step(lambda rows: model(rows, labels=rows).loss, ids, microbatches=2)
            else:
                model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()  # which loads kernels and connects
    with host_waits(mesh) as waits:
        step()
    assert waits == []


KERNELS = {
    "a large upload": lambda x, index: x[:, :1] + torch.ones(12, 1 << 16),
    "lookups": lambda x, index: (F.embedding(index, x), x[index], x.gather(0, index.expand(8, -1).T)),
    "writes": lambda x, index: (
        x.index_put([index], x[:4]),
        x.index_put([index], x[:4], True),
        x.index_add(0, index, x[:4]),
        x.index_copy(0, index, x[:4]),
        x.index_fill(0, index, 1.0),
        x.masked_fill(x > 0, torch.tensor(2.0)),
    ),
    "classes": lambda x, index: F.cross_entropy(x.T[:4], index),
    "summaries": lambda x, index: (x.argmax(), x.max(0), x.topk(2, 0), x.cumsum(0), x.var(0), x.logsumexp(0)),
    "groups": lambda x, index: torch.ops.aten._grouped_mm(
        x, torch.ones(2, 8, 8), torch.tensor([5, 11]).int()
    ),
    "windows": lambda x, index: (
        F.interpolate(x[None, None], (7, 5), mode="bilinear"),
        F.adaptive_max_pool1d(x.T, 5),
    ),
    "draws": lambda x, index: (
        F.dropout(x),
        x.sigmoid().bernoulli(),
        x.abs().multinomial(1),
        F.one_hot(index, 12),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_of_split_dimensions(name, mesh):
    x, index = split(torch.randn(12, 8), mesh), om.distribute_tensor(torch.tensor([3, 11, 0, 5]), mesh)
    KERNELS[name](x, index)
    with host_waits(mesh) as waits:
        KERNELS[name](x, index)
    assert waits == []
