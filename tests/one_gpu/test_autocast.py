"""`torch.autocast("cuda")` on a mesh, against the same on one card."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import onemesh as om
from onemesh.devices.autocast_lists import CUDA_CASTS
from onemesh.torch_compat.autocast import cast_ops, is_tied
from tests.compare import assert_same
from tests.compiled import assert_whole, split
from tests.parallel import models

# Each takes a float32 and a bfloat16 matrix.
FUNCTIONS = {
    "linear": lambda a, h: F.linear(a, a, a[0]),
    "einsum": lambda a, h: torch.einsum("ij,kj->ik", a, h),
    "mv": lambda a, h: a.mv(a[0]),
    "convolution": lambda a, h: F.conv1d(a[None], a[:, :, None]),
    "attention": lambda a, h: F.scaled_dot_product_attention(a[None, None], a[None, None], h[None, None]),
    "softmax": lambda a, h: (h.softmax(1), h.log_softmax(0), h.softmax(1, torch.bfloat16)),
    "sums": lambda a, h: (h.sum(), h.sum(0), h.cumsum(1), h.prod(1), h.mean(), h.long().sum()),
    "norms": lambda a, h: (
        h.norm(),
        torch.ops.aten.norm(h, 1),
        torch.ops.aten.norm(h, 2, [1]),
        F.normalize(h),
    ),
    "layer norms": lambda a, h: (F.layer_norm(h, [4], a[0]), F.group_norm(h, 2), F.rms_norm(h, [4])),
    "powers": lambda a, h: (h**2, 2**h, h.exp(), h.abs().rsqrt(), h.tanh()),
    "losses": lambda a, h: (F.cross_entropy(h, a.argmax(1)), F.mse_loss(h, a)),
    "widest": lambda a, h: (torch.addcmul(h, h, a), h[0].dot(a[0]), h[0].dot(h[1]), torch.tensordot(h, a)),
    "only on the CPU's lists": lambda a, h: (torch.cat([h, h]), F.pad(h[None], (1, 1), "reflect")),
    "float64": lambda a, h: (a.double() @ a.double(), a.double().exp()),
}


def test_the_lists_name_the_ops_that_torch_casts():
    assert cast_ops("CUDA") - set(CUDA_CASTS) == set()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ops_get_the_dtypes_that_they_get_on_one_card(name, mesh):
    a = torch.randn(4, 4)
    inputs = a, a.flip(0).bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        found = FUNCTIONS[name](*(split(x, mesh) for x in inputs))
        expected = FUNCTIONS[name](*(x.cuda() for x in inputs))
    assert_same(found, expected, rtol=3e-2, atol=3e-2, check_device=False)


def test_what_is_on_the_cpu_is_left_alone_and_blocks_nest(mesh):
    plain = torch.randn(4, 4)
    x, on_cpus = split(plain, mesh), split(plain, om.init_device_mesh("cpu", (2,)))

    def dtypes():
        return [(y @ y).dtype for y in (x, plain.cuda(), plain, on_cpus)]

    full, half = [torch.float32] * 2, [torch.float16] * 2
    with torch.autocast("cuda"):
        assert dtypes() == half + full
        for device in ("cuda", x.device.type):
            with torch.autocast(device, enabled=False):
                assert dtypes() == full + full
        assert dtypes() == half + full and torch.is_autocast_enabled(x.device.type)
    assert dtypes() == full + full and not is_tied() and not torch.is_autocast_enabled("cpu")
    with om.autocast(torch.bfloat16):
        assert dtypes() == [torch.bfloat16, torch.float32, torch.bfloat16, torch.bfloat16]


def test_a_model_that_turns_it_off_by_its_inputs_device_keeps_its_precision(make_mesh):
    """Llama does so for its rotary angles, which bfloat16 could not hold."""
    theirs = models.llama().model.rotary_emb.cuda()
    ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["dp"]))
    x, positions = torch.ones(2, 3, 4).cuda(), torch.tensor([[1001, 2003, 3005]] * 2).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        assert_same(ours(x, positions), theirs(x, positions), rtol=0, atol=1e-3, check_device=False)


def test_a_weight_is_cast_once_and_again_after_it_changes(mesh):
    weight, x = split(torch.ones(4, 4), mesh).requires_grad_(), split(torch.ones(4, 4), mesh)
    with torch.autocast("cuda"):
        first, second = x @ weight, x @ weight
        assert first.grad_fn.next_functions[1][0] is second.grad_fn.next_functions[1][0]
        with torch.no_grad():
            weight.mul_(2)
        assert (x @ weight).max().item() == 8


@pytest.mark.parametrize("way", ["plain", "checkpointed", "compiled", "entered when compiled", "pipelined"])
def test_a_llama_step_follows_one_card(way, make_mesh):
    theirs, ids = models.llama().cuda(), models.tokens().cuda()
    ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["pp" if way == "pipelined" else "fsdp"]))
    dtypes = []

    def loss_of(model, ids):
        logits = model(ids, use_cache=False).logits
        dtypes.append((logits.dtype, logits.softmax(-1).dtype))
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())

    def entering(ids):
        with torch.autocast("cuda", torch.bfloat16):
            return loss_of(ours, ids)

    steps = {
        "plain": lambda: loss_of(ours, ids),
        "checkpointed": lambda: checkpoint(loss_of, ours, ids, use_reentrant=False),
        "compiled": lambda: om.compile(loss_of)(ours, ids),
        "entered when compiled": lambda: om.compile(entering)(ids),
        "pipelined": lambda: om.pipeline_step(lambda rows: loss_of(ours, rows), ids, microbatches=2),
    }
    with torch.autocast("cuda", torch.bfloat16):
        expected = loss_of(theirs, ids)
    with om.profile() as profile:
        with torch.autocast("cuda", torch.bfloat16, enabled=way != "entered when compiled"):
            loss = steps[way]()
        if way != "pipelined":
            loss.backward()
    expected.backward()
    assert set(dtypes) == {(torch.bfloat16, torch.float32)}
    assert_same(loss, expected.cpu(), rtol=1e-2, atol=0)
    models.assert_same_gradients(ours, theirs.cpu(), tolerance=3e-2)
    if "compiled" in way:
        assert_whole(profile)
