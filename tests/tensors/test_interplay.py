"""The parts of PyTorch, and of its neighbours, that go round `__torch_dispatch__`."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import onemesh as om
from tests.compare import assert_same, check


@pytest.fixture
def value():
    return torch.randn(5, 4)


@pytest.fixture
def x(mesh, value):
    return om.distribute_tensor(value, mesh, [om.Shard(0)])


@pytest.fixture
def models(make_mesh):
    """A plain model, and a copy whose parameters are ours."""
    plain = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 6))
    plain[4].weight = plain[3].weight
    return om.parallelize(copy.deepcopy(plain), make_mesh((3,), ["fsdp"])), plain


def test_a_model_changes_its_dtype(models, value):
    assert_same(*(model.double()(value.double()) for model in models))
    assert models[0][4].weight is models[0][3].weight
    assert_same(*(model.to(torch.float32).state_dict() for model in models))


def test_data_can_be_replaced(x, value):
    x.data = x.t() * 2
    assert_same(x + 1, value.t() * 2 + 1)
    x.data = value[0].double()
    assert_same(x + 1, value[0].double() + 1)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        value.data = x


def test_a_deep_copy_is_independent_and_keeps_views_together(x, value):
    base, view = copy.deepcopy((x, x[1:3].t()))
    view.zero_()
    assert_same(x, value)
    assert_same(base, value.index_fill(0, torch.tensor([1, 2]), 0))
    assert base.placements == x.placements


def test_a_saved_tensor_opens_as_a_plain_one(x, value, models):
    file = io.BytesIO()
    torch.save({"x": x.t(), "sum": x.sum(0), "state": models[0].state_dict()}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_same(loaded, {"x": value.t(), "sum": value.sum(0), "state": models[1].state_dict()})
    assert type(pickle.loads(pickle.dumps(x))) is type(loaded["x"]) is torch.Tensor


def test_pickled_parameters_stay_tied(x, value):
    first, second = pickle.loads(pickle.dumps([nn.Parameter(x)] * 2))
    assert first is second and type(first) is nn.Parameter
    assert_same(first, value)


def test_states_load_both_ways(models, value):
    ours, plain = models
    doubled = {name: tensor * 2 for name, tensor in plain.state_dict().items()}
    ours.load_state_dict(doubled)
    plain.load_state_dict(ours.state_dict())
    assert_same(plain.state_dict(), doubled)


def test_it_acts_as_a_number(x, value):
    total, expected = x.sum(), value.sum()
    assert f"{total:.2f} {x[0, :1].gt(9).sum()}" == f"{expected:.2f} 0"
    assert_same(torch.tensor([total, x[1, 2]]), torch.tensor([expected, value[1, 2]]))
    assert [5, 6, 7][(x[0, 0] < 9).long()] == 6
    assert bool(x[0, 0] == x[0, 0]) and int(x.numel() + total * 0) == 20


def test_it_acts_as_a_sequence(x, value):
    assert len(x) == 5 and value[2, 1].item() in x
    assert_same([list(x), list(reversed(x))], [list(value), list(reversed(value))])
    assert x.tolist() == value.tolist()


def test_constructors_take_it(x, value):
    for made in (torch.as_tensor(x), torch.asarray(x), nn.Parameter(x), x.new_tensor(x), torch.Tensor(x)):
        assert_same(made + 0, value)
    with pytest.warns(UserWarning, match="copy construct"):
        assert_same(torch.tensor(x), value)


def test_numpy_reads_it(x, value):
    expected = value.numpy()
    for array in (
        x.numpy(),
        np.asarray(x),
        np.array(x),
        np.asarray([x, x])[0],
        np.positive(x),
        expected * 0 + x.cpu().numpy(),
    ):
        np.testing.assert_array_equal(np.asarray(array), expected)
    assert_same(x * expected, value * value)
    assert_same(x[np.array([3, 0])] * np.float32(2), value[[3, 0]] * 2)
    for array in (x.numpy(), np.asarray(x)):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    np.array(x)[0] = 1
    with pytest.raises(RuntimeError, match="requires grad"):
        x.requires_grad_().numpy()


def test_a_plain_operand_counts_as_it_is_at_the_call(x, value):
    plain = torch.zeros(4)
    results = [x + plain]
    plain.numpy()[:] = 1
    results.append(x + plain)
    plain.data += 1
    assert_same([*results, x + plain], [value, value + 1, value + 2])


def test_a_plain_tensor_can_be_written_to(mesh):
    def program(x):
        plain = torch.zeros(5, 4)
        plain += x
        plain[1:3] = x[:2] * 2
        plain.index_add_(0, torch.tensor([0, 0]), x[3:])
        plain[x > 0] *= 3
        return plain, torch.mul(x.detach(), 2, out=torch.empty(0))

    assert type(check(program, [torch.randn(5, 4)], mesh, [[om.Shard(0)]])[0]) is torch.Tensor


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x * w,
        lambda x, w: F.linear(x, w.repeat(2, 1)),
        lambda x, w: torch.stack([x[0], w]),
        lambda x, w: x.clone().index_put_((torch.tensor([1]),), w),
        lambda x, w: torch.linalg.solve(x[:4], w),
        lambda x, w: F.layer_norm(x, [4], w),
    ],
)
@pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")
def test_a_plain_leaf_gets_a_plain_gradient(x, value, use):
    weights = [torch.arange(1.0, 5, requires_grad=True) for _ in range(2)]
    for source, weight in zip((x, value), weights):
        use(source, weight).square().sum().backward()
    assert type(weights[0].grad) is torch.Tensor
    assert_same(weights[0].grad, weights[1].grad, rtol=1e-3, atol=1e-3)


def test_a_plain_tensor_can_be_indexed_by_ours(x, value):
    assert_same(value[x[:, 0] > 0], value[value[:, 0] > 0])
    assert_same(value[x.argmax(1)], value[value.argmax(1)])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode, models, x, value):
    def program(model, x):
        with mode():
            x[1:].t()[0].add_(1)
            made = model.eval()(x).unsqueeze_(0).reshape(3, 10).contiguous()
            made[1].zero_()
            image = F.pad(x[None, None], (1, 1, 1, 1), "circular")
            pooled = F.max_pool2d(F.conv2d(image, torch.ones(1, 1, 2, 2)), 2)
            return x, made, pooled, made.to(torch.float64).chunk(2), x.as_strided((2, 2), (4, 1)).flatten()

    results = program(models[0], x), program(models[1], value.clone())
    assert_same(*results)
    assert [r.is_inference() for r in results[0][:2]] == [r.is_inference() for r in results[1][:2]]
    assert_same(results[0][1][0] + 1, results[1][1][0] + 1)


def test_hooks_see_and_change_gradients(x, value):
    def program(x):
        seen = []
        x.requires_grad_().register_hook(lambda gradient: gradient * 2)
        x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
        layer, middle = nn.Tanh(), x.sin()
        layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
        middle.retain_grad()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.cpu(), lambda t: t):
            layer(middle).square().sum().backward()
        return seen, middle.grad, x.grad

    assert_same(program(x), program(value))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(x, reentrant):
    weight = torch.randn(4, 4, requires_grad=True)

    def gradients(run):
        torch.manual_seed(1)
        x.grad = weight.grad = None
        run(lambda x: F.dropout(x @ weight).sin(), x.requires_grad_()).sum().backward()
        return x.grad.to_torch(), weight.grad

    expected = gradients(lambda function, x: function(x))
    assert_same(gradients(lambda function, x: checkpoint(function, x, use_reentrant=reentrant)), expected)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_gradients_of_gradients(mesh, dim):
    def penalty(x, weight):
        y = F.batch_norm(F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), weight), None, None, training=True)
        y = F.interpolate(F.max_pool2d(y.tanh(), 2), scale_factor=2, mode="bilinear")[..., 1:, :].roll(1, 2)
        return torch.autograd.grad(F.layer_norm(y, y.shape[2:]).sin().sum(), (x, weight), create_graph=True)

    inputs = [torch.randn(2, 2, 7, 4).double(), torch.randn(3, 2, 3, 3).double()]
    check(penalty, inputs, mesh, [[om.Shard(dim)], None])


def test_a_function_of_the_users_own(mesh):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.clone())
            ctx.mark_dirty(x)
            return x.pow_(3)

        @staticmethod
        def backward(ctx, gradient):
            return 3 * ctx.saved_tensors[0].square() * gradient

    check(lambda x: Cube.apply((x + 1)[1:]), [torch.randn(5, 2)], mesh, [[om.Shard(0)]])


def test_autocast_chooses_torchs_dtypes(mesh):
    def program(x, weight):
        with om.autocast(torch.bfloat16):
            y = F.conv1d(x, weight)
            return y, F.layer_norm(y @ y.mT, [3], weight[:, 0, 0]), F.mse_loss(y, y.detach() + 1)

    check(
        program, [torch.randn(2, 2, 6), torch.randn(3, 2, 2)], mesh, [[om.Shard(2)], None], rtol=0.1, atol=0.3
    )


def test_forward_mode_derivatives(x, value):
    def tangent(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            y = F.linear(dual[1:], value).tanh()
            y[0].mul_(2)
            return forward_ad.unpack_dual(y.sum(0)).tangent

    assert_same(tangent(x), tangent(value))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.grad,
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.hessian,
        torch.func.functionalize,
        lambda f: torch.func.vmap(torch.func.grad(f)),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
)
@pytest.mark.parametrize("ours", ["input", "weight"])
@pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")
def test_function_transforms(x, value, transform, ours):
    def result(x, weight):
        return transform(lambda x: F.linear(x.sin(), weight)[..., 1:].tanh().sum())(x)

    assert_same(result(x, value) if ours == "input" else result(value, x), result(value, value))


def test_addresses_hold_the_current_values(x, value):
    def read(tensor):
        return ctypes.c_float.from_address(tensor.data_ptr()).value

    address = x.data_ptr()
    assert x[2].data_ptr() == address + 32 != x.clone().data_ptr()
    assert read(x[2, 1]) == value[2, 1].item()
    x[2].fill_(7)
    assert (read(x[2, 1]), x.data_ptr()) == (7, address)
    assert x[1].untyped_storage().nbytes() == 80
    assert x.is_set_to(x.detach()) and not x.is_set_to(x.clone())
    with pytest.raises(RuntimeError, match="read-only"):
        x.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.from_dlpack(x),
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
        lambda x: torch.empty(0).set_(x),
        lambda x: x.share_memory_(),
        lambda x: torch.zeros(5, 4).map_(x, max),
        lambda x: torch.Tensor.numpy(x),
        lambda x: torch.Tensor.tolist(x),
    ],
)
def test_sharing_memory_with_this_process_is_refused(x, use):
    with pytest.raises((RuntimeError, BufferError, TypeError)):
        use(x)


def test_safetensors_saves_it(models, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    files = [tmp_path / name for name in ("ours", "plain")]
    for model, file in zip(models, files):
        safetensors.save_model(model, file)
    assert files[0].read_bytes() == files[1].read_bytes()


def test_hugging_face_saves_it(make_mesh, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_embd=8, n_head=2, vocab_size=11, bos_token_id=0, eos_token_id=0
    )
    plain = transformers.GPT2LMHeadModel(config)
    om.parallelize(copy.deepcopy(plain), make_mesh((2, 2), ["fsdp", "tp"])).save_pretrained(tmp_path)
    assert_same(transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), plain.state_dict())


def test_printing_is_torchs_with_the_placements(mesh, x, value):
    assert repr(x) == repr(value)[:-1] + ", placements=[Shard(0)])"
    assert "grad_fn=<MulBackward0>" in str(x.requires_grad_() * 2)
    large = torch.arange(40_000.0).view(200, 200)
    assert (
        repr(om.distribute_tensor(large, mesh, [om.Shard(1)]))
        == repr(large)[:-1] + ", placements=[Shard(1)])"
    )
