import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import onemesh as om
from tests.compare import assert_same, place
from tests.compiled import assert_whole, check, split

SCALE = 2.0


def layer(x, w):
    return F.dropout(F.layer_norm(x @ w, (5,)), 0.3).softmax(0).mean(1) + torch.rand_like(x).sum()


def test_every_layout_gives_one_graph_each_way(mesh):
    compiled = om.compile(layer)
    for rows, first, second in [
        (7, om.Shard(0), om.Replicate()),
        (7, om.Shard(1), om.Shard(0)),
        (7, om.Partial(), om.Shard(1)),
        (2, om.Shard(0), om.Shard(1)),
    ]:

        def make(rows=rows, first=first, second=second):
            x, w = torch.randn(rows, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)
            return place(x, mesh, [first]), place(w, mesh, [second])

        assert_whole(check(layer, make, compiled))


def test_each_call_draws_new_keys_in_eager_order(mesh):
    def noisy(x):
        before = torch.randn(3)
        return F.dropout(x) * before + torch.randn(3) + F.dropout(x)

    x, compiled = om.ones(6, 3, device_mesh=mesh, placements=[om.Shard(0)]), om.compile(noisy)
    torch.manual_seed(3)
    expected = [noisy(x).to_torch() for _ in range(3)]
    torch.manual_seed(3)
    assert_same([compiled(x) for _ in range(3)], expected)
    assert not torch.equal(expected[0], expected[1])


def test_nothing_goes_stale(mesh, monkeypatch):
    offset, shift = torch.zeros(3), 1

    def function(x, flag):
        return (x * SCALE + offset if flag else x - SCALE) + shift

    x, compiled = split(torch.randn(4, 3), mesh), om.compile(function)
    assert_same(compiled(x, True), x.to_torch() * 2 + 1)
    offset.numpy()[:] = 5  # No version counter sees this write.
    assert_same(compiled(x, True), x.to_torch() * 2 + 6)
    shift = 3
    assert_same(compiled(x, True), x.to_torch() * 2 + 8)
    monkeypatch.setitem(function.__globals__, "SCALE", -1.0)
    assert_same(compiled(x, True), 8 - x.to_torch())
    assert_same(compiled(x, False), x.to_torch() + 4)
    assert compiled(x.double(), False).dtype == torch.float64


def test_a_changing_float_is_an_input_and_not_a_new_graph(mesh):
    def function(x, rate, power):
        return (x * (1 - rate)).exp() ** power

    compiled = om.compile(function)
    x = split(torch.rand(5, requires_grad=True), mesh)
    for step in range(40):
        rate, power = step / 50, 2.0 if step < 37 else step / 20
        with om.profile() as profile:
            result = compiled(x, rate, power)
            (gradient,) = torch.autograd.grad(result.sum(), x)
        expected = function(x.to_torch(), rate, power)
        assert_same([result, gradient], [expected, expected * power * (1 - rate)])
        assert_whole(profile)


def test_modes_inside_and_outside(mesh):
    def function(x, w):
        with torch.no_grad():
            frozen = x @ w
        with om.autocast(torch.bfloat16):
            low = x @ w
        return frozen, low, x @ w

    def make():
        return split(torch.randn(4, 3), mesh), om.randn(3, 3, device_mesh=mesh, requires_grad=True)

    compiled = om.compile(function)
    assert_whole(check(function, make, compiled))
    with om.autocast(torch.bfloat16):
        assert compiled(*make())[2].dtype == torch.bfloat16
    with torch.inference_mode():
        assert_whole(check(function, make, compiled), backward=0)


def test_plain_tensors_mix_in_and_get_plain_gradients(mesh):
    def function(x, weight):
        return F.linear(x, weight * 2) + torch.arange(2), weight.sum()

    weight = torch.randn(2, 3, requires_grad=True)
    assert_whole(check(function, lambda: (split(torch.randn(4, 3), mesh), copy.deepcopy(weight))))
    om.compile(function)(split(torch.randn(4, 3), mesh), weight)[0].sum().backward()
    assert type(weight.grad) is torch.Tensor


def test_moves_between_meshes_are_captured(make_mesh):
    near, far = make_mesh((2, 2), ["a", "b"]).unbind("a")

    def function(x):
        return (x * 2).redistribute(far, [om.Shard(1)]).sin().redistribute(placements=[om.Replicate()])

    assert_whole(check(function, lambda: [split(torch.randn(5, 3, requires_grad=True), near)]))
    result = om.compile(function)(split(torch.randn(5, 3, requires_grad=True), near))
    assert (result.device_mesh, result.placements) == (far, (om.Replicate(),))


def test_a_pending_input_is_reduced_once(mesh):
    def function(total, x):
        return total.abs() + x.sum().abs() + x.exp().sum().abs()

    x = split(torch.randn(7), mesh)
    total = x.sum()
    assert_same(om.compile(function)(total, x), function(x.to_torch().sum(), x.to_torch()))
    assert total.placements == (om.Replicate(),)


def test_code_that_asks_what_a_tensor_is_gets_the_truth(mesh):
    def function(x):
        y = x + 1
        return y * isinstance(y, om.Tensor), y * hasattr(y, "to_torch"), y * (y.placements[0] == om.Shard(0))

    check(function, lambda: [split(torch.randn(4), mesh)])


def test_what_is_not_captured_runs_and_is_named(mesh):
    def function(x):
        y = x.sin()
        total = torch.zeros(3)
        total += y.detach().sum(0)
        return y[y > 0].sum() * (total * 2).sum().item()

    profile = check(function, lambda: [split(torch.randn(4, 3, requires_grad=True), mesh)])
    assert profile.graphs["forward"] >= 2
    assert any("needs an answer" in reason and __file__ in reason for reason in profile.not_captured)
    assert any(f"{__file__}:{function.__code__.co_firstlineno + 4}" in r for r in profile.not_captured)


def test_a_bad_call_raises_torchs_error_and_the_next_is_captured(mesh):
    compiled = om.compile(lambda x, y: x @ y)
    x = split(torch.randn(4, 3), mesh)
    with pytest.raises(RuntimeError, match=r"4.*3"):
        compiled(x, x)
    with om.profile() as profile:
        assert_same(compiled(x, x.t()), x.to_torch() @ x.to_torch().t())
    assert_whole(profile, backward=0)
    with pytest.raises(TypeError, match="function or a torch"):
        om.compile(3)


def test_a_failure_poisons_only_what_depends_on_it(mesh):
    def function(table, rows):
        found = F.embedding(rows, table)
        return found.sum().abs(), table.sum().abs()

    compiled, table = om.compile(function), om.ones(4, 2, device_mesh=mesh)
    bad, good = compiled(table, split(torch.tensor([0, 1, 9]), mesh))
    with pytest.raises(om.WorkerError, match=f"embedding.*{__file__}:{function.__code__.co_firstlineno + 1}"):
        bad.item()
    assert good.item() == 8
    assert compiled(table, split(torch.tensor([0, 1, 2]), mesh))[0].item() == 6
    om.synchronize()


@torch.library.custom_op("onemesh_tests::flipped", mutates_args=())
def flipped(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


flipped.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore::onemesh.errors.FallbackWarning")
def test_fallbacks_are_reported_at_every_call(mesh):
    compiled, x = om.compile(lambda x: flipped(x) + 1), split(torch.arange(4.0), mesh)
    for _ in range(2):
        with om.profile() as profile:
            assert compiled(x).tolist() == [4, 3, 2, 1]
        assert profile.fallbacks == ["onemesh_tests.flipped.default"]
    with om.strict(), pytest.raises(om.FallbackError, match="flipped"):
        compiled(x)


def test_backward_takes_any_subset_of_results_and_frees_as_autograd_does(mesh):
    compiled = om.compile(lambda x, y: (x.sin() * 2, y.exp()))
    x, y = (split(torch.randn(5, requires_grad=True), mesh) for _ in range(2))
    a, _ = compiled(x, y)
    a.sum().backward(retain_graph=True)
    assert y.grad is None
    a.backward(torch.ones(5))
    assert_same(x.grad, 4 * x.to_torch().cos())
    with pytest.raises(RuntimeError, match="second time"):
        compiled_twice = om.compile(lambda x: x.exp().sin())(x).sum()
        compiled_twice.backward()
        compiled_twice.backward()


def test_a_saved_tensor_that_has_changed_is_refused(mesh):
    compiled = om.compile(lambda x, bias: ((x.sin() + bias).exp(), x + bias))
    x, bias = (split(torch.randn(5, requires_grad=True), mesh) for _ in range(2))
    for changed in ("x", "result", "bias", "total"):
        result, total = compiled(x, bias)
        with torch.no_grad():
            {"x": x, "result": result, "bias": bias, "total": total}[changed].add_(1)
        if changed in ("bias", "total"):
            result.sum().backward()
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                result.sum().backward()


def test_second_derivatives_see_the_same_dropout(mesh):
    def inner(x):
        return F.dropout(x.sin() * x)

    def penalty(function):
        return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    check(
        penalty(inner), lambda: [split(torch.randn(9, requires_grad=True), mesh)], penalty(om.compile(inner))
    )


def test_activation_checkpointing_inside_and_outside(mesh):
    def block(x):
        return F.dropout(x.sin()).exp() * x

    def around(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    def make():
        return [split(torch.randn(9, requires_grad=True), mesh)]

    assert check(block, make, around(om.compile(block))).graphs == {"forward": 2, "backward": 1}
    assert_whole(check(block, make, om.compile(around(block))))


def test_a_compiled_module_shares_its_state(make_mesh):
    model = om.parallelize(
        nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2)), make_mesh((2,), ["dp"])
    )
    compiled, x = om.compile(model), torch.randn(6, 3)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert compiled.eval() is compiled and not model.training
    twin = copy.deepcopy(compiled)
    with om.profile() as profile:
        assert_same(twin(x), model(x).to_torch())
    assert_whole(profile, backward=0)
    assert twin(x).placements == (om.Shard(0),)


def test_memory_returns_after_each_step(mesh):
    compiled = om.compile(lambda x: (x.sin().exp() @ x.t()).sum())
    x = split(torch.randn(30, 30, requires_grad=True), mesh)
    sizes = []
    for _ in range(3):
        loss = compiled(x)
        during = om.workers()[0].memory_bytes
        loss.backward()
        sizes.append(om.workers()[0].memory_bytes)
    assert sizes[1] == sizes[2] < during


def by_hand(x):
    (x * x).sum().backward()
    with torch.no_grad():
        x -= 0.1 * x.grad
    x.grad = None
    return x * 2


def new_data(x):
    x.data = x.data * 2
    x.data.add_(1)
    return x * x


def hooked(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * torch.rand_like(gradient))
    return y.sin()


def own_generator(x):
    return x + torch.empty_like(x).normal_(generator=torch.Generator().manual_seed(3))


def into_plain(x):
    total = torch.zeros(6, 4)
    total[1] = x[0]
    return total * 2 + x


def transformed(x):
    return torch.vmap(torch.sin)(x) * 2


@pytest.mark.parametrize("function", [by_hand, new_data, hooked, own_generator, into_plain, transformed])
def test_awkward_functions_give_the_same(mesh, function):
    compiled = om.compile(function)
    for _ in range(2):
        check(function, lambda: [split(torch.randn(6, 4, requires_grad=True), mesh)], compiled)


def shares(x, y):
    x.data = y
    y.add_(1)
    return x * 2


def leaves_views_behind(x, y):
    view = x[1:]
    x.data = y * 2
    return view + x.add_(1)[1:]


def shrinks(x, y):
    x.data = y[:4] * 2
    return x + 1


@pytest.mark.parametrize("function", [shares, leaves_views_behind, shrinks])
def test_assigning_data_swaps_the_storage_as_in_plain_torch(mesh, function):
    compiled, plain = om.compile(function), [torch.randn(7, 4), torch.randn(7, 4)]
    ours = [split(tensor, mesh) for tensor in plain]
    for _ in range(2):
        assert_same(compiled(*ours), function(*plain))
        ours[1].add_(5)
        plain[1].add_(5)
        assert_same(ours, plain)


def test_code_that_reads_an_arguments_layout_sees_it_change(make_mesh):
    def function(x, like):
        moved = x.redistribute(like.device_mesh, like.placements)
        return moved * like.local_shapes[0][0] + isinstance(like.placements[0], om.Shard)

    compiled, x = om.compile(function), om.ones(6, device_mesh=make_mesh((2,)))
    for workers, placement, expected in [(2, om.Shard(0), 4), (3, om.Shard(0), 3), (3, om.Replicate(), 6)]:
        like = om.ones(6, device_mesh=make_mesh((workers,)), placements=[placement])
        result = compiled(x, like)
        assert result.tolist() == [expected] * 6
        assert (result.device_mesh, result.placements) == (like.device_mesh, like.placements)


def ends_at_once(x):
    print(end="")
    return x.sin()


def ends_in_a_loop(x):
    for _ in range(2):
        x = x.sin()
        print(end="")
    return x


@pytest.mark.parametrize(("function", "line"), [(ends_at_once, 1), (ends_in_a_loop, 3)])
def test_an_end_that_leaves_no_graph_is_named_at_every_call(mesh, function, line):
    compiled, x = om.compile(function), split(torch.randn(4), mesh)
    compiled(x)
    with om.profile() as profile:
        assert_same(compiled(x), function(x.to_torch()))
    place = f"{__file__}:{function.__code__.co_firstlineno + line}"
    assert any(place in reason and "builtin" in reason for reason in profile.not_captured), (
        profile.not_captured
    )


def test_an_error_in_tracing_is_named_at_every_call(mesh, monkeypatch):
    monkeypatch.setattr("onemesh.compiler.dynamo.lines_of", lambda graph: 1 / 0)
    compiled, x = om.compile(lambda x: x + 1), split(torch.zeros(3), mesh)
    for _ in range(5):
        with om.profile() as profile:
            assert compiled(x).tolist() == [1, 1, 1]
        assert "ZeroDivisionError" in profile.not_captured[0]


def test_a_function_that_has_been_traced_too_often_says_so(mesh, monkeypatch):
    monkeypatch.setattr("onemesh.torch_compat.capture._MOST_TRACES", 2)
    compiled, x = om.compile(lambda x, name: getattr(x, name)()), split(torch.ones(3), mesh)
    for name, whole in [("sin", True), ("cos", True), ("exp", False), ("exp", False), ("sin", True)]:
        with om.profile() as profile:
            assert_same(compiled(x, name), getattr(torch.ones(3), name)())
        assert profile.not_captured == [] if whole else "traced 2 times" in profile.not_captured[0]
