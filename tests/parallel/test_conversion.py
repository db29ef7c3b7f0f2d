"""A model's tensors go to the workers and stay there, as the objects that they were."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import MODELS, assert_same_gradients, check_step, mesh_of, text_batch

KINDS = ["dp=3", "fsdp=2", "tp=2", "pp=2"]


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))


def train(model, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.randn(5, 6)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [p.detach().clone() for p in model.parameters()]


def compare(script, mesh):
    """`script(spread)` builds a model, calls `spread` on it, and gives what the user can see."""
    results = []
    for spread in (lambda model: om.parallelize(model, mesh), lambda model: model):
        torch.manual_seed(0)
        results.append(script(spread))
    assert_same(*results)


@pytest.mark.parametrize("kinds", KINDS)
def test_hooks_on_parameters_run_whenever_they_were_set(kinds, make_mesh):
    def script(spread):
        model, seen = mlp(), []
        weight, bias = model[0].weight, model[2].bias
        weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        removed = weight.register_hook(lambda gradient: gradient * 0)
        bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.view(2, 3)))
        spread(model)
        removed.remove()
        weight.register_hook(lambda gradient: gradient * 3)
        spread(model)
        bias.register_hook(lambda gradient: gradient + 1)
        model(torch.randn(5, 6)).sum().backward()
        bias.grad *= 2
        return seen, weight.grad

    compare(script, mesh_of(make_mesh, kinds))


class Scaled(nn.Parameter):
    def scaled(self):
        return self * self.scale


def test_a_parameter_keeps_its_class(make_mesh):
    model = mlp()
    weight = model[0].weight = Scaled(model[0].weight.detach())
    weight.scale = 2
    theirs = copy.deepcopy(model)
    om.parallelize(model, make_mesh((2,), ["fsdp"]))
    for kept in (weight, copy.deepcopy(model)[0].weight):
        assert isinstance(kept, Scaled) and type(kept).__name__ == "Scaled"
        assert_same(kept.scaled(), theirs[0].weight * 2)
    assert weight.local_shapes == [(4, 6)] * 2
    x = torch.randn(5, 6)
    for one in (model, theirs):
        one(x).sum().backward()
    assert_same(om.compile(model)(x), theirs(x))
    assert_same_gradients(model, theirs)


def transposed(model):
    model[2].weight = nn.Parameter(model[0].weight.t())


def same_data(model):
    model[2].weight.data = model[0].weight.data.view(6, 8)
    model[2].bias.data = model[0].bias.data[1:7]


def partly(model):
    line = torch.randn(10)
    model[0].bias.data, model[2].bias.data = line[:8], line[4:]


def flattened(model):
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return flat


def by_attribute(model):
    model.alias, model.row = model[0].weight.data, model[2].weight[1]
    model.register_forward_hook(lambda model, args, y: y * model.row.sum() + model.alias.sum())


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("tie", [transposed, same_data, partly, flattened, by_attribute])
def test_parameters_that_share_memory_go_on_sharing_it(tie, kinds, make_mesh):
    def script(spread):
        flat = tie(model := mlp())
        spread(spread(model))
        if flat is not None:
            flat *= 0.5
        return train(model), flat

    compare(script, mesh_of(make_mesh, kinds))


def test_parameters_that_only_lie_side_by_side_are_sharded(make_mesh):
    flattened(model := mlp())
    om.parallelize(model, make_mesh((2,), ["fsdp"]))
    assert model[0].weight.local_shapes == [(4, 6)] * 2


def test_buffers_keep_their_identity_and_their_views(make_mesh):
    def script(spread):
        model, counts = mlp(), torch.zeros(2, 3)
        model.register_buffer("counts", counts)
        model.register_buffer("column", counts[:, 1])
        model.register_buffer("bits", counts.view(torch.int32))
        model.rows = list(counts)
        spread(model)
        model.column += 1
        model.rows[1] += 2
        assert model.counts is counts
        return counts, model.column, model.bits, model.rows

    compare(script, make_mesh((2,), ["dp"]))


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("early", [False, True])
def test_gradients_stay_views_of_a_flat_buffer(early, kinds, make_mesh):
    def script(spread):
        model = mlp() if early else spread(mlp())
        sizes = [p.numel() for p in model.parameters()]
        flat = model[0].weight.new_zeros(sum(sizes))
        for parameter, piece in zip(model.parameters(), flat.split(sizes)):
            parameter.grad = piece.view_as(parameter)
        spread(model)
        for _ in range(2):
            flat.zero_()
            model(torch.randn(5, 6)).sum().backward()
        return flat, [p.grad for p in model.parameters()]

    compare(script, mesh_of(make_mesh, kinds))


@pytest.mark.parametrize("kinds", ["fsdp=2", "pp=2"])
def test_an_optimizer_and_its_state_follow_the_model(kinds, make_mesh):
    def script(spread):
        model, file = mlp(), io.BytesIO()
        train(model, optimizer := torch.optim.AdamW(model.parameters(), 0.1))
        torch.save(optimizer.state_dict(), file)
        spread(model)
        for change in (
            lambda: None,
            model.cpu,
            lambda: model.to("cpu", torch.float32),
            lambda: model._apply(torch.Tensor.cpu),
            lambda: model._apply(lambda tensor: tensor.cpu()),
            lambda: optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()))),
        ):
            change()
            weights = train(model, optimizer, 1)
            for parameter in model.parameters():
                shapes = getattr(parameter, "local_shapes", None)
                assert getattr(optimizer.state[parameter]["exp_avg"], "local_shapes", None) == shapes
        return weights

    compare(script, mesh_of(make_mesh, kinds))


@pytest.mark.parametrize("kinds", ["fsdp=2", "pp=2,tp=2"])
def test_layers_that_are_added_later_join_the_model(kinds, make_mesh):
    def script(spread):
        model = copy.deepcopy(spread(mlp()))
        model.append(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)))
        model[0].bias = nn.Parameter(torch.randn(8))
        weights = train(model)
        assert len({isinstance(t, om.Tensor) for t in (*model.parameters(), *model.buffers())}) == 1
        return weights, list(model.buffers())

    compare(script, mesh_of(make_mesh, kinds))


def test_another_models_weights_are_not_taken_in_by_a_functional_call(make_mesh):
    model, other = om.parallelize(mlp(), make_mesh((2,), ["dp"])), mlp()
    model[0].bias, x = nn.Parameter(torch.randn(8)), torch.randn(5, 6)
    assert_same(torch.func.functional_call(model, dict(other.named_parameters()), (x,)), other(x))
    assert all(type(p) is nn.Parameter for p in other.parameters())
    model(x)
    assert isinstance(model[0].bias, om.Tensor)


@pytest.mark.parametrize("kinds", ["fsdp=2", "tp=2"])
def test_resized_embeddings_are_split_again(kinds, make_mesh):
    theirs, batch = MODELS["llama"][0](), text_batch()
    ours = om.parallelize(copy.deepcopy(theirs), mesh_of(make_mesh, kinds))
    for model in (ours, theirs):
        torch.manual_seed(0)
        model.resize_token_embeddings(200, mean_resizing=False)
        model(**batch).loss.backward()
    assert_same_gradients(ours, theirs)
    for weight in (ours.get_input_embeddings().weight, ours.get_output_embeddings().weight):
        assert [shape[0] for shape in weight.local_shapes] == [100, 100]


@pytest.mark.parametrize("kinds", ["fsdp=2,tp=2", "pp=2"])
def test_layers_in_torchs_checkpoint_wrapper(kinds, make_mesh):
    model = MODELS["llama"][0]()
    model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    check_step(model, text_batch() | {"use_cache": False}, mesh_of(make_mesh, kinds))


def test_a_layer_of_a_parallelized_model_can_be_pickled(make_mesh):
    model, x = om.parallelize(mlp(), make_mesh((2,), ["dp"])), torch.randn(5, 6)
    data = pickle.dumps(model[0])
    assert b"onemesh" not in data
    assert_same(model[0](x), pickle.loads(data)(x))


def test_a_tensor_class_with_its_own_ops_is_refused(make_mesh):
    from torch.testing._internal.two_tensor import TwoTensor

    model = mlp()
    model.register_buffer("pair", TwoTensor(torch.ones(2), torch.ones(2)))
    with pytest.raises(TypeError, match="pair is a TwoTensor"):
        om.parallelize(model, make_mesh((2,), ["dp"]))
    assert type(model[0].weight) is nn.Parameter


@pytest.mark.parametrize("tie", [transposed, partly, lambda model: None])
def test_a_copy_has_neither_the_gradients_nor_the_shared_memory_of_parameters(tie, make_mesh):
    def script(spread):
        tie(model := mlp())
        spread(model)(torch.randn(5, 6)).sum().backward()
        return train(copy.deepcopy(model))

    compare(script, make_mesh((2,), ["fsdp"]))


def test_a_model_that_is_placed_in_inference_mode_can_be_trained(make_mesh):
    def script(spread):
        model, layer = mlp(), nn.Linear(6, 6)
        with torch.inference_mode():
            spread(model).insert(0, layer)(torch.randn(5, 6))
        assert type(layer.weight) is type(model[1].weight)
        return train(model)

    compare(script, make_mesh((2,), ["fsdp"]))


@pytest.mark.parametrize("kinds", ["dp=2", "pp=2"])
def test_a_graph_from_before_a_parameter_was_placed_gives_it_its_gradient(kinds, make_mesh):
    def script(spread):
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        early = model(torch.randn(5, 6)).sum()
        spread(model).append(nn.Linear(6, 6))
        decay = sum(p.square().sum() for p in model.parameters())
        (early + decay + model(torch.randn(5, 6)).sum()).backward()
        return [p.grad for p in model.parameters()]

    compare(script, mesh_of(make_mesh, kinds))


def test_assigned_weights_are_placed_as_those_that_they_replace(make_mesh):
    model = om.parallelize(mlp(), make_mesh((2,), ["dp"]))
    placements = [p.placements for p in model.parameters()]
    model.load_state_dict({name: x / 2 for name, x in model.state_dict().items()}, assign=True)
    assert [p.placements for p in model.parameters()] == placements


def test_a_parameter_that_was_used_while_plain_has_its_gradients_on_the_workers(make_mesh):
    model, mesh, seen = mlp(), make_mesh((2,), ["dp"]), []
    model(om.distribute_tensor(torch.randn(5, 6), mesh)).sum().backward()
    model[0].bias.register_hook(lambda gradient: seen.append(type(gradient)))
    train(om.parallelize(model, mesh), steps=1)
    assert seen == [om.Tensor]
