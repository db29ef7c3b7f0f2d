"""Where a sum of the workers' answers is most easily not the answer: precision, order, errors and cost."""

import math

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import assert_same, check


def split(x, mesh, dim=0):
    return om.distribute_tensor(torch.as_tensor(x), mesh, [om.Shard(dim)] * mesh.ndim)


def test_variance_far_from_zero(mesh):
    x = 1e7 + torch.arange(11.0)
    assert split(x, mesh).var().item() == 11
    assert split(torch.tensor([1e30, -1e30]), mesh).std(correction=0).item() == pytest.approx(1e30)


def test_logsumexp_of_large_and_infinite_values(mesh):
    x = torch.tensor([[1e4, 1e4, 0, 0], [-math.inf] * 4, [0, 0, math.inf, 0], [-math.inf] * 3 + [1]])
    assert_same(split(x, mesh, 1).logsumexp(1), x.logsumexp(1))


def test_a_product_that_overflows_on_one_worker_only(mesh):
    x = torch.tensor([1e-30, 1, 1e30, 1e30, 1e-30, 1])
    assert split(x, mesh).prod().item() == pytest.approx(1)
    assert_same(split(x, mesh).cumprod(0), x.cumprod(0))


def test_half_types_accumulate_in_float32(mesh):
    x = torch.tensor([4e4, 4e4, -4e4, -4e4, 1, 2], dtype=torch.float16)
    assert (split(x, mesh).sum().item(), split(x, mesh).mean().item()) == (3, 0.5)
    assert split(x, mesh).cumsum(0)[-1].item() == 3
    assert split(torch.full((6,), 300.0).half(), mesh).norm().item() == 735
    scores, labels = torch.full((9, 2), -3e4).half(), torch.zeros(9, dtype=torch.int64)
    assert F.nll_loss(split(scores, mesh), labels).item() == 3e4


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_nan_on_any_worker_is_the_extreme(place, dtype, mesh):
    x = split(torch.ones(3, dtype=dtype).index_fill(0, torch.tensor(place), math.nan), mesh)
    assert math.isnan(x.max().item()) and math.isnan(x.min().item()) and x.argmin().item() == place


def test_a_lookup_keeps_the_sign_of_zero(mesh):
    assert split([-0.0, 0.0], mesh)[torch.tensor([1, 0])].signbit().tolist() == [False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_a_long_sort_is_stable_and_stays_split(dtype, make_mesh):
    x = (torch.randn(1000) * 20).round().to(dtype)
    for mesh, descending in ((make_mesh((3,)), False), (make_mesh((2, 2)), True)):
        with om.strict():
            ours = split(x, mesh).sort(stable=True, descending=descending)
        assert_same(ours, x.sort(stable=True, descending=descending))
        assert max(ours.values.local_shapes) == (math.ceil(1000 / mesh.size),)


@pytest.mark.parametrize(
    "placements", [[om.Shard(1)], [om.Shard(1), om.Shard(2)], [om.Replicate(), om.Shard(1)]]
)
def test_a_shuffle_moves_each_row_at_most_once(placements, make_mesh):
    mesh = make_mesh((3,) if len(placements) == 1 else (2, 2))
    x, order = torch.randn(2, 100, 128), torch.randint(100, (101,))
    for shuffle in (lambda x: x[:, order - 50], lambda x: x.index_select(1, order)):
        result = check(shuffle, [x], mesh, [placements])
        assert list(result.placements) == placements
    with om.profile() as profile:
        result.detach()[:, order].sin()
    assert 0 < profile.bytes_moved < result.numel() * 4 * (1 + (om.Replicate() in placements))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.argmax(),
        lambda x: x.var(0),
        lambda x: x.cumsum(0),
        lambda x: x.topk(2, 0),
        lambda x: x[x > 0] * 2,
        lambda x: x.nonzero() + 1,
        lambda x: x[torch.tensor([5, 999]), torch.tensor([0, 3])] + 1,
        lambda x: x.index_add_(0, torch.tensor([5, 999]), torch.ones(2, 4)),
        lambda x: x.triu(2).repeat(2, 1),
    ],
)
def test_only_summaries_move(function, mesh):
    x = split(torch.randn(1000, 4), mesh)
    with om.profile() as profile:
        function(x)
    assert profile.bytes_moved < 1000 and not profile.fallbacks


BAD = torch.tensor([0, 5])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[BAD],
        lambda x: x[-1 - BAD],
        lambda x: x.take(BAD * 2),
        lambda x: x.index_select(0, -BAD // 5),
        lambda x: x.gather(0, BAD[None]),
        lambda x: x.scatter(0, BAD[None], 1.0),
        lambda x: x.index_fill_(0, BAD, 1.0),
        lambda x: x.index_add(0, BAD, x[:2]),
        lambda x: x.index_put_((BAD,), x[0]),
        lambda x: F.one_hot(x.long() + 3, 4),
        lambda x: F.embedding_bag(BAD, x, BAD[:1]),
        lambda x: F.binary_cross_entropy(x * 2, x),
        lambda x: (x.long()[:, 0] - 2).bincount(),
        lambda x: x.repeat_interleave(x.long()[:, 0] - 2, 0),
        lambda x: x.long() // 0,
        lambda x: x.masked_scatter(x > 0, x[:2]),
        lambda x: x[torch.ones(4, dtype=torch.bool)],
        lambda x: x.index_put((BAD[:1],), x, True),
        lambda x: torch._assert_async(x.sum() < 0),
    ],
)
def test_what_torch_refuses_is_refused(function, mesh):
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.ones(5, 2))
    with pytest.raises((RuntimeError, IndexError)) as error:
        function(split(torch.ones(5, 2), mesh)).tolist()
    assert "rule" not in str(error.value).partition("Traceback")[0].replace("/rules/", "")


def test_a_singular_matrix_raises_torchs_own_error(mesh):
    matrices = torch.eye(2).repeat(4, 1, 1)
    matrices[3] = 0
    with om.strict(), pytest.raises(torch.linalg.LinAlgError, match="Batch element 3"):
        torch.linalg.inv(split(matrices, mesh))


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
@pytest.mark.parametrize("size", [0, None])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, **out: torch.matmul(x, x[0], **out),
        lambda x, **out: torch.linalg.matrix_rank(x, hermitian=True, **out),
        lambda x, **out: torch.cumsum(x, 0, **out),
        lambda x, **out: torch.nonzero(x, **out),
    ],
)
def test_out_is_filled_and_resized(function, size, mesh):
    x = torch.eye(3).repeat(4, 1, 1)
    expected = function(x)
    out = split(expected.new_zeros(expected.shape if size is None else size), mesh)
    assert function(split(x, mesh), out=out) is out
    assert_same(out, expected)


SPARSE = {
    "embedding": lambda table, rows, scales: F.embedding(rows, table, sparse=True) * scales.mT,
    "embedding_bag": lambda table, rows, scales: F.embedding_bag(
        rows, table, mode="sum", sparse=True, per_sample_weights=scales
    ),
    "gather": lambda table, rows, scales: table.gather(0, rows.t(), sparse_grad=True) * scales.mT,
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_gradient_is_refused_only_when_it_is_made(name, mesh):
    function, table, rows = SPARSE[name], torch.randn(4, 1), torch.tensor([[1, 3, 1]])
    ours, scales = split(table, mesh), split(torch.ones(1, 3), mesh).requires_grad_()
    function(ours, rows, scales).sum().backward()
    assert_same(scales.grad, table[rows, 0])
    for weight, indices in ((ours, rows), (table, split(rows, mesh))):
        result = function(weight.requires_grad_(), indices, scales).sum()
        assert_same(result, table[rows].sum())
        with pytest.raises(
            NotImplementedError, match=f"{name} with sparse.*=True asks for a sparse gradient"
        ):
            result.backward()
        assert weight.grad is None


def test_a_mask_is_filled_from_a_number_of_another_dtype(mesh):
    x = split([1.0, -1, 3], mesh)
    x[x > 0] = torch.tensor(2)
    assert_same(x, torch.tensor([2.0, -1, 2]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("nested", [False, True])
def test_an_encoder_in_inference_with_padding(nested, mesh):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested).eval()
    x, padding = torch.randn(4, 5, 4), torch.arange(5) >= torch.tensor([[5], [3], [2], [4]])
    with torch.no_grad(), om.strict(not nested):
        expected = encoder(x, src_key_padding_mask=padding)
        for parameter in encoder.parameters():
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(om.distribute_tensor(parameter, mesh)))
        assert_same(encoder(split(x, mesh), src_key_padding_mask=split(padding, mesh)), expected)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers_on_a_split_batch(kind, mesh):
    layer, lengths = kind(2, 3, batch_first=True), torch.tensor([2, 3, 1, 3])

    def packed(x):
        rows = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return torch.nn.utils.rnn.pad_packed_sequence(layer(rows)[0])[0]

    check(lambda x: (layer(x), packed(x)), [torch.randn(4, 3, 2)], mesh, [[om.Shard(0)]])
