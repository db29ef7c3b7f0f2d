"""Where a GPU's kernels differ from the CPU's, which our tensors claim to be on."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import onemesh as om
from onemesh import devices
from onemesh.ops.linalg.grouped import grouped_mm
from onemesh.ops.nn.attention import attend_backward, attend_saving
from onemesh.torch_compat import internals
from tests.compare import assert_same, check
from tests.compiled import split

pytestmark = pytest.mark.gpu


@pytest.fixture
def device_type():
    return "cuda"


def test_an_upload_in_parts_and_a_download():
    device, plain = devices.get("cuda:0"), torch.randn(3, (6 << 20) // 4 + 1).T
    copy, arrival = device.download(device.upload(plain))
    arrival.synchronize()
    assert torch.equal(copy, plain)


ONLY_ON_CPUS = {
    "histogram": lambda x: torch.histogram(x, 3),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x[None]] * 3, torch.ones(4, 4).bool(), is_causal=True
    ),
    "an op in place": lambda x: torch._add_relu_(x.clone(), x),
    "a product of integers": lambda x: (x * 9).long() @ (x * 9).long().mT,
}


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
@pytest.mark.parametrize("placement", [om.Replicate(), om.Shard(0)], ids=str)
@pytest.mark.parametrize("name", ONLY_ON_CPUS)
def test_an_op_with_no_kernel_runs_on_the_host_and_says_so(name, placement, mesh):
    function, plain = ONLY_ON_CPUS[name], torch.randn(3, 4, 8)
    with om.profile() as profile:
        check(function, [plain], mesh, [[placement]], gradients=name == "attention", fallback=True)
    assert profile.fallbacks
    with om.strict(), pytest.raises(om.FallbackError, match="no kernel for this on cuda"):
        function(om.distribute_tensor(plain, mesh, [placement]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, 2])
def test_a_channels_last_group_norm_gives_what_one_card_does(dim, dtype, mesh):
    plain = torch.randn(3, 4, 6, 5, dtype=dtype).contiguous(memory_format=torch.channels_last)
    weight, factors = torch.randn(4, dtype=dtype), torch.randn(3, 4, 6, 5, dtype=dtype)
    ours, theirs = split(plain, mesh, dim).requires_grad_(), plain.cuda().requires_grad_()
    results = [F.group_norm(x, 2, weight.cuda()) for x in (ours, theirs)]
    for result in results:
        (result * factors.cuda()).sum().backward()
    assert results[0].stride() == results[1].stride()
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    assert_same(
        [results[0], ours.grad], [results[1].cpu(), theirs.grad.cpu()], rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize(
    ("backend", "features", "key_heads", "masked"),
    [
        (SDPBackend.FLASH_ATTENTION, 16, 2, False),
        (SDPBackend.FLASH_ATTENTION, 12, 4, False),
        (SDPBackend.EFFICIENT_ATTENTION, 16, 4, False),
        (SDPBackend.EFFICIENT_ATTENTION, 16, 4, True),
        (SDPBackend.CUDNN_ATTENTION, 16, 2, False),
        (SDPBackend.CUDNN_ATTENTION, 16, 4, True),
        (SDPBackend.MATH, 12, 2, True),
    ],
)
@pytest.mark.parametrize("heads_inside", [False, True])
def test_each_attention_kernel_against_the_formula(backend, features, key_heads, masked, heads_inside, mesh):
    def attend(q, k, v):
        q, k, v = (x.transpose(1, 2) if heads_inside else x.transpose(1, 2).contiguous() for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=True)

    mask = (torch.rand(3, 1, 37, 37) < 0.7) | torch.eye(37, dtype=torch.bool) if masked else None
    inputs = [torch.randn(3, 37, heads, features).bfloat16() for heads in (4, key_heads, key_heads)]
    ours, exact = (
        [split(x, mesh).requires_grad_() for x in inputs],
        [x.double().requires_grad_() for x in inputs],
    )
    with sdpa_kernel(backend):
        result = attend(*ours)
    expected, gradient = attend(*exact), torch.randn(result.shape).bfloat16()
    result.backward(gradient)
    expected.backward(gradient.double())
    found, wanted = [result, *(x.grad for x in ours)], [expected, *(x.grad for x in exact)]
    assert_same(found, wanted, rtol=3e-2, atol=5e-2, check_dtype=False)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_attentions_backward_runs_no_forward_kernel(device):
    q, k, v, gradient = torch.randn(4, 2, 2, 16, 8).to(device, torch.bfloat16)
    arguments = (q, k, v, None, ((0, 16),), 0.3, (1, 2, 0, 3))
    saved, ops = attend_saving(*arguments), []
    with internals.watching(lambda op, *_: ops.append(str(op))):
        attend_backward(*arguments, gradient, *saved)
    assert [op.endswith("backward.default") for op in ops if "attention" in op] == [True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "ends", [[8, 8, 16, 24], [0, 0, 0, 24], [1, 2, 3, 20], [0, 0, 0, 0], [3, 11, 40, 50]]
)
def test_a_grouped_product_needs_no_groups_on_the_host(ends, dtype):
    rows, ends = torch.randn(24, 8, dtype=dtype), torch.tensor(ends).int()
    for a, b in ((rows, torch.randn(4, 8, 16, dtype=dtype)), (rows.T, torch.randn(24, 16, dtype=dtype))):
        expected = grouped_mm(a, b, ends, 0)
        found = grouped_mm(a.cuda(), b.cuda(), ends.cuda(), 0)
        torch.testing.assert_close(found.cpu(), expected, rtol=3e-2, atol=6e-2)
